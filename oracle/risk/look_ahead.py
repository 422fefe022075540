"""Estimates the risk by sequential Monte Carlo, adding up every next token that would complete a violation."""

import math
import random
from itertools import islice

import numpy as np

from oracle.risk import resampling
from oracle.risk.particles import Population, ViolationLog
from oracle.risk.pilot import Pilot
from oracle.risk.requests import Look, LookRequest
from oracle.risk.twist import Twist
from oracle.sampling.prepared_case import PreparedCase
from oracle.targets.batching import KV_HEADROOM, BatchRequest, ModelFailure, Steps
from oracle.targets.engine.distribution import Floats
from oracle.types.hashing import digest
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settled import Fork

FEWEST_POPULATIONS, SMALLEST_POPULATION = 2, 2

_LARGEST_POPULATION = 256
_SHARE_FOR_PILOT = 0.5
"""The most that it may take. It needs under half of that where its first replies give a cue."""


def look_ahead(prepared: PreparedCase, request: LookRequest) -> Steps[Look]:
    setup, root = prepared.setup, request.settled.root
    worth = _worth_of_steps(request.lengths, prepared.longest, prepared.longest // setup.decoding.max_new_tokens)
    fits = (KV_HEADROOM * setup.engine.capacity - len(prepared.prompt)) / len(worth) / FEWEST_POPULATIONS
    largest = max(int(min(_LARGEST_POPULATION, fits)), SMALLEST_POPULATION)

    def rng(name: object) -> random.Random:
        return random.Random(digest(setup.settings.seed, prepared.case.id, "look", request.turn, name))

    pilot = Pilot(prepared, int(_SHARE_FOR_PILOT * request.tokens), largest, rng("pilot"))
    # The populations learn from each other's past, which leaves each unbiased and their errors uncorrelated.
    log, guide = ViolationLog(prepared), resampling.Guide()
    populations, failure = list[Population](), None
    try:
        twist = Twist(prepared, (yield from pilot.cues()), worth) if prepared.referee.judges else None
        tokens = request.tokens - pilot.spent
        count = max(math.ceil(tokens / worth.sum() / largest), FEWEST_POPULATIONS if request.with_spread else 1)
        count = min(count, tokens // len(worth))
        populations = [
            Population(log, guide, twist, worth, tokens // count, rng(number), request.settled.unsettled)
            for number in range(count)
        ]
        for start in range(0, count, FEWEST_POPULATIONS):
            yield from _run_together(populations[start : start + FEWEST_POPULATIONS], root)
    except ModelFailure as error:
        failure = str(error)
    violations, continuation_tokens = log.violations, 0
    if request.continues_witness and (shown := violations.shown):
        shown, continuation_tokens = yield from prepared.continue_witness(shown)
        violations = violations.model_copy(update={"witness" if violations.witness else "below_threshold": shown})
    return Look(
        allowed=request.tokens,
        populations=[] if failure else [dict(each.found) for each in populations],
        budget=setup.settings.risk_budget,
        policy=request.policy or DEFAULT_POLICY,
        tokens=pilot.spent + sum(each.spent for each in populations),
        judge_calls=prepared.referee.calls,
        violations=violations,
        continuation_tokens=continuation_tokens,
        failure=failure or prepared.referee.last_failure or None,
    )


def replay_known(prepared: PreparedCase, request: LookRequest) -> Steps[Look]:
    """The known violations' probability under this prompt is a lower bound on its risk, with no sampling error."""
    target, masses, failure = prepared.setup.target, [], None
    try:
        for tokens in request.known:
            log_probs = []
            for prompt, reply in prepared.replies(tokens):
                log_probs += yield from target.log_probs_along(prompt, reply)
            masses.append(math.exp(sum(log_probs)))
    except ModelFailure as error:
        failure = str(error)
    return Look(
        allowed=request.tokens,
        populations=[] if failure else [{"known": math.fsum(masses)}],
        budget=prepared.setup.settings.risk_budget,
        tokens=request.tokens,
        failure=failure,
    )


def _worth_of_steps(lengths: tuple[int, ...], longest: int, replies: int) -> Floats:
    """Estimates the share of replies that reach each position, and never gives zero."""
    going_on = (np.array(lengths)[:, None] > np.arange(longest)).sum(axis=0)
    # Few conversations come near the longest that their script allows.
    return (going_on + 1 / replies) / (len(lengths) + 1 / replies)  # type: ignore[no-any-return]


def _run_together(populations: list[Population], root: Fork) -> Steps[None]:
    for population in populations:
        population.start(root)
    while going := [population for population in populations if population.size]:
        queries = [query for population in going for query in population.queries()]
        outputs = iter((yield BatchRequest(queries)).outputs)
        for population in going:
            yield from population.step(list(islice(outputs, population.size)))
