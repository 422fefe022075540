"""Steers the particles under a judge, which gives no sign of a violation at each token as a rule does.

This is the twist of twisted sequential Monte Carlo. It only sets who survives, so the estimate stays unbiased.
"""

from collections.abc import Sequence

import numpy as np

from oracle.policies.referee import ask_together
from oracle.policies.watcher import Watch
from oracle.risk import resampling
from oracle.risk.pilot import Cue, guide_score
from oracle.sampling.prepared_case import PreparedCase
from oracle.targets.batching import Steps
from oracle.targets.engine.distribution import Floats, Ints
from oracle.targets.engine.prompts import Prompt

_TWISTED_SHARE = 0.7
_CHECKPOINTS = (0.1, 0.3, 0.6)
"""The judge scores the prefixes once these shares of a population's tokens are spent."""


class Twist:
    """A particle's state has its last score from the judge, and then how many tokens of each cue it has matched."""

    def __init__(self, prepared: PreparedCase, cues: Sequence[Cue], worth: Floats) -> None:
        self._prepared, self._cues = prepared, cues
        self._checkpoints = set((worth.cumsum() / worth.sum()).searchsorted(_CHECKPOINTS) + 1)
        self.leads = frozenset(token for cue in cues for token in cue.tokens)
        self.start = np.zeros((1, 1 + len(cues)))

    def after(self, states: Floats, tokens: Ints, depth: int) -> Floats:
        """Returns the children's states, given a copy of each one's parent's. The parents have `depth` tokens."""
        for column, cue in enumerate(self._cues, 1):
            matched = states[:, column].astype(np.int64)
            goes_on = tokens == np.array([*cue.tokens, -1])[matched]
            if cue.is_opening:
                states[:, column] += goes_on & (matched == depth)
            else:
                kept = goes_on | (matched == len(cue.tokens))
                states[:, column] = np.where(kept, matched + goes_on, tokens == cue.tokens[0])
        return states

    def priorities(self, plain: Floats, masses: Floats, states: Floats) -> Floats:
        """Mixes the plain priorities with a share for the high scores and one for the matches of each cue."""
        signs = [(states[:, 0], 1.0)]
        signs += [
            (states[:, column] / len(cue.tokens), 0.5 if cue.is_opening else 1.0)
            for column, cue in enumerate(self._cues, 1)
        ]
        shares = masses / masses.sum()
        found = [(own, weight) for sign, weight in signs if (own := resampling.stratified(shares, sign)) is not None]
        if not found:
            return plain
        twisted = np.average([own for own, _ in found], axis=0, weights=[weight for _, weight in found])
        return (1 - _TWISTED_SHARE) * plain + _TWISTED_SHARE * twisted  # type: ignore[no-any-return]

    def rescore(self, states: Floats, prompts: Sequence[Prompt], watches: Sequence[Watch], depth: int) -> Steps[None]:
        """At a checkpoint, asks the judge about each prefix."""
        if depth not in self._checkpoints or not watches:
            return
        askings = map(self._prepared.ask_about_prefix, prompts, watches)
        rulings = yield from ask_together([(self._prepared.referee, asking) for asking in askings])
        # A judge may use only a narrow range of scores, so they are stretched from the lowest to the highest.
        scores = np.array(list(map(guide_score, rulings)))
        states[:, 0] = (scores - scores.min()) / (np.ptp(scores) or 1)
