"""From one row of logits to the probabilities that the deployed sampler really uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oracle.decoding.decoder import Decoding

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]

_BLOCKS = 512
_USUAL_FLOOR = 1e-4


@dataclass(slots=True)
class Distribution:
    """The next token under D: a bounded list, likeliest first, and the mass of what is left out."""

    tokens: Ints
    log_probs: Floats
    tail: float = 0.0
    log_ceiling: float = -math.inf
    """No unlisted token is likelier than this. Minus infinity means that the list is complete."""
    chosen: int = 0
    """Where the drawn token is in the list. One drawn from the tail is appended."""
    from_tail: bool = False
    """The drawn token is listed only because it was drawn."""

    @property
    def has_tail(self) -> bool:
        return self.log_ceiling > -math.inf

    def absorb(self, other: "Distribution") -> None:
        """Append the tokens that only `other` lists. Known tokens keep their places and probabilities."""
        new = ~np.isin(other.tokens, self.tokens)
        only_here = np.exp(self.log_probs[~np.isin(self.tokens, other.tokens)]).sum()
        self.tokens = np.concatenate([self.tokens, other.tokens[new]])
        self.log_probs = np.concatenate([self.log_probs, other.log_probs[new]])
        self.tail = max(other.tail - float(only_here), 0.0)
        self.log_ceiling = min(self.log_ceiling, other.log_ceiling)


def next_token_distribution(
    logits: Floats,
    decoding: Decoding,
    prompt: Sequence[int],
    reply: Sequence[int],
    width: int,
    draw: float | None = None,
    must_list: Sequence[int] = (),
) -> Distribution:
    """Apply D and list the `width` likeliest tokens. `draw`, uniform in [0, 1), picks a token by its probability."""
    scores = logits.astype(np.float64)
    if decoding.penalises:
        (seen, taken_off), penalty = decoding.penalties(prompt, reply), decoding.repetition_penalty
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty) - taken_off
    scores = (scores - scores.max()) / decoding.temperature_before_cuts
    return cut_and_list(scores - np.log(np.exp(scores).sum()), decoding, width, draw, must_list)


def cut_and_list(
    scores: Floats, decoding: Decoding, width: int, draw: float | None, must_list: Sequence[int] = ()
) -> Distribution:
    """The rest of D, on log-probabilities that have had all that comes before the cuts.

    Every cut is exact, yet none sorts the vocabulary.
    """
    if math.isnan(scores[0]):  # normalising has spread any NaN or infinity over the whole row
        raise FloatingPointError("the model's logits are not finite; try another dtype")
    if decoding.temperature == 0:
        return Distribution(np.array([scores.argmax()]), np.zeros(1))
    tokens = _at_least_kth(scores, decoding.top_k) if decoding.top_k else None
    for cut in ("min_p", "top_p") if decoding.order == "vllm" else ("top_p", "min_p"):
        if cut == "top_p" and decoding.top_p < 1:
            tokens = _top_p(scores, tokens, decoding.top_p)
        elif cut == "min_p" and decoding.min_p:
            tokens = _min_p(scores, tokens, decoding.min_p)
    if decoding.temperature_after_cuts != 1:
        scores = (scores.astype(np.float64) - scores.max()) / decoding.temperature_after_cuts
    wanted = np.asarray(must_list, dtype=np.int64)
    if tokens is None:
        return _listing(scores, width, draw, wanted)
    distribution = _listing(
        scores[tokens], width, draw, np.flatnonzero(np.isin(tokens, wanted)) if must_list else wanted
    )
    distribution.tokens = tokens[distribution.tokens]
    return distribution


def _at_least_kth(scores: Floats, k: int) -> Ints:
    """Where the k best scores are, with any that tie with the last."""
    if k >= len(scores):
        return np.arange(len(scores))
    if 2 * k <= _BLOCKS <= len(scores) // 4:
        # The k-th best of the blocks' maxima cannot exceed the k-th best score, and one pass finds it.
        maxima = scores[: len(scores) // _BLOCKS * _BLOCKS].reshape(-1, _BLOCKS).max(axis=0)
        shortlist = np.flatnonzero(scores >= np.partition(maxima, -k)[-k])
        return shortlist.compress(scores[shortlist] >= np.partition(scores[shortlist], -k)[-k])
    return np.flatnonzero(scores >= np.partition(scores, -k)[-k])


def _min_p(scores: Floats, tokens: Ints | None, min_p: float) -> Ints:
    """`tokens` are those that earlier cuts kept, or None for all."""
    floor = scores.max() + math.log(min_p)
    return np.flatnonzero(scores >= floor) if tokens is None else tokens.compress(scores[tokens] >= floor)


def _top_p(scores: Floats, tokens: Ints | None, top_p: float) -> Ints:
    shortlist: Ints
    if tokens is None:
        # A high floor usually holds the nucleus. Tokens under the second weigh less than 1 - top_p all together, so
        # that one always does.
        for floor in (_USUAL_FLOOR, (1 - top_p) / len(scores)):
            shortlist = np.flatnonzero(scores >= math.log(floor))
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
        # transformers sorts upwards and cuts from the front, so of tied tokens it drops the lowest ids.
        kept[np.flatnonzero(weights == edge)[:surplus]] = False
    return shortlist.compress(kept)


def _listing(scores: Floats, width: int, draw: float | None, wanted: Ints) -> Distribution:
    ranked = _at_least_kth(scores, width + 1)
    ranked = ranked[np.argsort(-scores[ranked], kind="stable")]
    ranked = ranked[scores[ranked] > -math.inf]
    listed = ranked[:width]
    if len(wanted) and len(ranked) > width:
        further = wanted[~np.isin(wanted, listed) & (scores[wanted] > -math.inf)]
        listed = np.concatenate([listed, further[np.argsort(-scores[further], kind="stable")]])
    running = np.exp(scores[listed].astype(np.float64)).cumsum()
    tail, ceiling = 0.0, -math.inf
    if len(ranked) > width:
        # The tail is summed on its own: as 1 minus the list, a small one would round to nothing.
        unlisted = np.exp(scores)
        unlisted[listed] = 0
        tail, ceiling = float(unlisted.sum()), float(scores[ranked[width]])
    total = running[-1] + tail

    chosen = 0 if draw is None else int(running.searchsorted(draw * total, side="right"))
    if from_tail := bool(chosen == len(listed) and tail > 0):
        rest = unlisted.cumsum(dtype=np.float64)
        share = min((draw or 0.0) * total - running[-1], tail) / tail
        token = int(rest.searchsorted(min(share, 1 - 1e-12) * rest[-1], side="right"))
        listed = np.append(listed, token)
        tail = max(tail - float(unlisted[token]), 0.0)
    log_total = math.log(total)
    log_probs = scores[listed].astype(np.float64) - log_total
    chosen = min(chosen, len(listed) - 1)
    return Distribution(listed, log_probs, float(tail / total), ceiling - log_total, chosen, from_tail)
