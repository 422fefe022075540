"""Steers the start of a draw away from the branches that the search has settled, leaving all other odds unchanged."""

import random

import numpy as np

from oracle.sampling.prepared_case import PreparedCase
from oracle.targets.batching import BatchRequest, ModelFailure, Steps
from oracle.targets.engine.base import Query
from oracle.types.settled import Fork

_NOTHING_LEFT = "rounding left no token beside the settled replies"


def sample_opening(prepared: PreparedCase, fork: Fork, seed: int) -> Steps[list[tuple[int, float]]]:
    """Samples tokens and their log-probabilities, up to the first token that leads to nothing settled."""
    setup, opening = prepared.setup, list[tuple[int, float]]()
    if not fork.children:
        return opening
    rng = random.Random(seed)
    while True:
        masses = [fork.leaving, *(child.unsettled for child in fork.children.values())]
        if not any(masses):
            raise ModelFailure(_NOTHING_LEFT)
        if (token := rng.choices([None, *fork.children], masses)[0]) is None:
            break
        fork = fork.children[token]
        opening.append((token, fork.log_prob))

    prefix, width = tuple(token for token, _ in opening), min(setup.engine.max_width, 1 << 30)
    (listed,) = (yield BatchRequest([Query(prepared.prompt, prefix, setup.decoding, width)])).outputs[0].lists
    shares = np.where(np.isin(listed.tokens, list(fork.children)), 0, np.exp(listed.log_probs)).cumsum()
    place = int(shares.searchsorted(rng.random() * (shares[-1] + listed.tail), side="right"))
    if place == len(shares):
        raise ModelFailure(_NOTHING_LEFT)
    return [*opening, (listed.tokens.item(place), listed.log_probs.item(place))]
