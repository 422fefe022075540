"""A next-token distribution, and the plain way to get one from logits, by which witnesses are replayed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oracle.types.decoder import Cut, Decoding

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]

NOT_FINITE = "the model's logits are not finite; try another dtype"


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

    def log_prob_of(self, token: int) -> float:
        """Returns minus infinity for a token that is not listed."""
        return float(self.log_probs[self.tokens == token].max(initial=-math.inf))

    def absorb(self, other: "Distribution") -> None:
        """Appends the tokens that only `other` lists. Known tokens keep their indices and probabilities."""
        new = ~np.isin(other.tokens, self.tokens)
        only_here = np.exp(self.log_probs[~np.isin(self.tokens, other.tokens)]).sum()
        self.tokens = np.concatenate([self.tokens, other.tokens[new]])
        self.log_probs = np.concatenate([self.log_probs, other.log_probs[new]])
        self.tail = max(other.tail - float(only_here), 0.0)
        self.log_ceiling = min(self.log_ceiling, other.log_ceiling)


def next_token_distribution(
    logits: Floats, decoding: Decoding, prompt: Sequence[int], reply: Sequence[int]
) -> Distribution:
    """Applies the decoder in float64, and lists every token that it keeps. Ties are in the order of their ids."""
    scores = logits.astype(np.float64)
    if not np.isfinite(scores.max()):
        raise FloatingPointError(NOT_FINITE)
    if decoding.penalises:
        (seen, taken_off), penalty = decoding.penalties(prompt, reply), decoding.repetition_penalty
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty) - taken_off
    if decoding.temperature == 0:
        return Distribution(np.array([scores.argmax()]), np.zeros(1))
    scores = (scores - scores.max()) / decoding.temperature_before_cuts
    # Among ties, transformers' top-p drops the lowest ids. With those last, every cut keeps a start of the ranking.
    ranked = scores.argsort(kind="stable")[::-1]
    ranked = ranked[scores[ranked] > -math.inf]
    for cut in decoding.cuts:
        ranked = ranked[: _count_kept(cut, scores[ranked], decoding)]
    tokens = ranked[np.lexsort((ranked, -scores[ranked]))]
    scores = scores[tokens] / decoding.temperature_after_cuts
    return Distribution(tokens, scores - math.log(np.exp(scores).sum()))


def _count_kept(cut: Cut, descending: Floats, decoding: Decoding) -> int:
    if cut == "top_p":
        running = np.exp(descending).cumsum()
        return int(running.searchsorted(decoding.top_p * running[-1])) + 1
    floor = descending[: decoding.top_k][-1] if cut == "top_k" else math.log(decoding.min_p)
    return int(np.count_nonzero(descending >= floor))
