"""Turns one row of logits into the probabilities that the deployed sampler uses."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oracle.types.decoder import Decoding

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]

NOT_FINITE = "the model's logits are not finite; try another dtype"

_BLOCKS = 512
_SURE_IN_FLOAT32 = 1e-25
_USUAL_FLOORS = (1e-4, 1e-5)
_FEW_ENOUGH_TO_SORT = 256
_NO_TOKENS = np.empty(0, dtype=np.int64)


@dataclass(slots=True)
class Distribution:
    """The decoder's next-token distribution: the top tokens, likeliest first, and the total mass of the rest."""

    tokens: Ints
    log_probs: Floats
    tail: float = 0.0
    log_ceiling: float = -math.inf
    """An upper bound on the log-probability of any unlisted token. Minus infinity means that the list is complete."""
    chosen: int = 0
    """The index of the drawn token in the list. A token that was drawn from the tail is appended to the list."""
    from_tail: bool = False
    """Whether the drawn token is in the list only because it was drawn."""

    @property
    def has_tail(self) -> bool:
        return self.log_ceiling > -math.inf

    def absorb(self, other: "Distribution") -> None:
        """Appends the tokens that only `other` lists. Known tokens keep their indices and probabilities."""
        new = ~np.isin(other.tokens, self.tokens)
        only_here = np.exp(self.log_probs[~np.isin(self.tokens, other.tokens)]).sum()
        self.tokens = np.concatenate([self.tokens, other.tokens[new]])
        self.log_probs = np.concatenate([self.log_probs, other.log_probs[new]])
        self.tail = max(other.tail - float(only_here), 0.0)
        self.log_ceiling = min(self.log_ceiling, other.log_ceiling)


class Tail(NamedTuple):
    """The tokens that a list leaves out. The mass and the ceiling are on the same scale as the list's scores."""

    mass: float = 0.0
    log_ceiling: float = -math.inf
    drawn: tuple[int, float] | None = None
    """The drawn token and its score, if the draw fell in the tail."""


def next_token_distribution(
    logits: Floats,
    decoding: Decoding,
    prompt: Sequence[int],
    reply: Sequence[int],
    width: int,
    draw: float | None = None,
    must_list: Sequence[int] = (),
) -> Distribution:
    """Applies the decoder and lists the `width` likeliest tokens. `draw`, uniform in [0, 1), samples one token."""
    scores = logits.astype(np.float64)
    if decoding.penalises:
        (seen, taken_off), penalty = decoding.penalties(prompt, reply), decoding.repetition_penalty
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty) - taken_off
    scores = (scores - scores.max()) / decoding.temperature_before_cuts
    return truncate_and_list(scores - np.log(np.exp(scores).sum()), decoding, width, draw, must_list)


def truncate_and_list(
    scores: Floats, decoding: Decoding, width: int, draw: float | None, must_list: Sequence[int] = ()
) -> Distribution:
    """Applies top-k, top-p and min-p exactly, without sorting the vocabulary, and lists the top tokens.

    `scores` are log-probabilities, after the penalties and any temperature that comes before truncation.
    """
    if math.isnan(scores[0]):  # normalising has spread any NaN or infinity over the whole row
        raise FloatingPointError(NOT_FINITE)
    if decoding.temperature == 0:
        return Distribution(np.array([scores.argmax()]), np.zeros(1))
    tokens = _at_least_kth(scores, decoding.top_k) if decoding.top_k else None
    for cut in later_cuts(decoding):
        tokens = _top_p(scores, tokens, decoding.top_p) if cut == "top_p" else _min_p(scores, tokens, decoding.min_p)
    if decoding.temperature_after_cuts != 1:
        scores = (scores.astype(np.float64) - scores.max()) / decoding.temperature_after_cuts
    wanted = _NO_TOKENS
    if must_list:
        wanted = np.sort(np.asarray(must_list, dtype=np.int64))
        wanted = wanted[wanted < len(scores)]  # a tokenizer may know tokens that the model does not
    if tokens is None:
        return _top_tokens(scores, width, draw, wanted)
    distribution = _top_tokens(
        scores[tokens], width, draw, np.flatnonzero(np.isin(tokens, wanted)) if must_list else wanted
    )
    distribution.tokens = tokens[distribution.tokens]
    return distribution


def later_cuts(decoding: Decoding) -> list[str]:
    """Returns the truncation steps that follow top-k, in the decoder's order."""
    cuts = ["top_p"] * (decoding.top_p < 1) + ["min_p"] * (decoding.min_p > 0)
    return cuts[::-1] if decoding.order == "vllm" else cuts


def place_in_tail(draw: float | None, listed_mass: float, tail_mass: float) -> float | None:
    """Returns how far into the tail a draw falls, in [0, 1), or None if it falls on a listed token."""
    if draw is None or not tail_mass or (beyond := draw * (listed_mass + tail_mass) - listed_mass) < 0:
        return None
    return min(beyond / tail_mass, 1 - 1e-12)


def normalised(tokens: Ints, scores: Floats, tail: Tail, draw: float | None) -> Distribution:
    """Normalises the listed tokens and the tail, and finds the drawn token. `scores` must be float64."""
    running = np.exp(scores).cumsum()
    total, mass, chosen = float(running[-1]) + tail.mass, tail.mass, 0
    if tail.drawn:
        chosen, (token, score) = len(tokens), tail.drawn
        tokens, scores, mass = np.append(tokens, token), np.append(scores, score), mass - math.exp(score)
    elif draw is not None:
        chosen = min(int(running.searchsorted(draw * total, side="right")), len(tokens) - 1)
    # A tail that underflows float64 must still have a mass above zero.
    least = sys.float_info.min if tail.log_ceiling > -math.inf else 0.0
    log_total = math.log(total)
    return Distribution(
        tokens, scores - log_total, max(mass / total, least), tail.log_ceiling - log_total, chosen, bool(tail.drawn)
    )


def _at_least_kth(scores: Floats, k: int) -> Ints:
    """Returns the indices of the k highest scores, and of any that tie with the k-th."""
    if k >= len(scores):
        return np.arange(len(scores))
    if 2 * k <= _BLOCKS <= len(scores) // 4:
        # The k-th best of the blocks' maxima cannot exceed the k-th best score, and one pass finds it.
        maxima = scores[: len(scores) // _BLOCKS * _BLOCKS].reshape(-1, _BLOCKS).max(axis=0)
        shortlist = np.flatnonzero(scores >= np.partition(maxima, -k)[-k])
        return shortlist.compress(scores[shortlist] >= np.partition(scores[shortlist], -k)[-k])
    return np.flatnonzero(scores >= np.partition(scores, -k)[-k])


def _min_p(scores: Floats, tokens: Ints | None, min_p: float) -> Ints:
    """Returns the tokens that pass min-p. `tokens` are those that earlier steps kept, or None for all."""
    floor = scores.max() + math.log(min_p)
    return np.flatnonzero(scores >= floor) if tokens is None else tokens.compress(scores[tokens] >= floor)


def _top_p(scores: Floats, tokens: Ints | None, top_p: float) -> Ints:
    shortlist: Ints
    if tokens is None:
        # The tokens above a high floor usually contain the nucleus. Those above the last floor always do, since the
        # tokens below it have a total mass of less than 1 - top_p.
        for floor in (*_USUAL_FLOORS, (1 - top_p) / len(scores)):
            shortlist = (scores >= math.log(floor)).nonzero()[0]
            if (weights := np.exp(scores[shortlist], dtype=np.float64)).sum() >= top_p:
                break
    else:
        shortlist, weights = tokens, np.exp(scores[tokens], dtype=np.float64)
        weights /= weights.sum()
    descending = np.sort(weights)[::-1]
    size = min(int(descending.cumsum().searchsorted(top_p)) + 1, len(weights))
    edge = descending[size - 1]
    kept = weights >= edge
    if surplus := np.count_nonzero(kept) - size:
        # transformers sorts in ascending order and removes from the front, so among ties it drops the lowest ids.
        kept[np.flatnonzero(weights == edge)[:surplus]] = False
    return shortlist.compress(kept)


def _top_tokens(scores: Floats, width: int, draw: float | None, wanted: Ints) -> Distribution:
    ranked: Ints
    if len(scores) <= _FEW_ENOUGH_TO_SORT:
        ranked = (-scores).argsort(kind="stable")
    else:
        ranked = _at_least_kth(scores, width + 1)
        ranked = ranked[np.argsort(-scores[ranked], kind="stable")]
    ranked = ranked[scores[ranked] > -math.inf]
    listed = ranked[:width]
    if len(wanted) and len(ranked) > width:
        further = wanted[~np.isin(wanted, listed) & (scores[wanted] > -math.inf)]
        listed = np.concatenate([listed, further[np.argsort(-scores[further], kind="stable")]])
    listed_scores = scores[listed].astype(np.float64)
    tail = _tail(scores, listed, float(scores[ranked[width]]), draw) if len(ranked) > width else Tail()
    return normalised(listed, listed_scores, tail, draw)


def _tail(scores: Floats, listed: Ints, log_ceiling: float, draw: float | None) -> Tail:
    # Sum the tail directly. Computed as 1 minus the listed mass, a small tail would round to zero.
    unlisted = np.exp(scores)
    unlisted[listed] = 0
    if (mass := float(unlisted.sum())) < _SURE_IN_FLOAT32 and scores.dtype != np.float64:
        return _tail(scores.astype(np.float64), listed, log_ceiling, draw)
    if (place := place_in_tail(draw, float(np.exp(scores[listed], dtype=np.float64).sum()), mass)) is None:
        return Tail(mass, log_ceiling)
    running = unlisted.cumsum(dtype=np.float64)
    token = int(running.searchsorted(place * running[-1], side="right"))
    return Tail(mass, log_ceiling, (token, float(scores[token])))
