"""One case's search from start to finish: run the method, then read the verdict off the tree."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from oracle.sampling.prepared_case import PreparedCase
from oracle.search import baselines, walks
from oracle.search.boa import boa
from oracle.search.scheduler import Scheduler
from oracle.search.sketch import sketch
from oracle.search.state import SearchState
from oracle.search.tree import MassTotals, Tree
from oracle.targets.batching import Clock, ModelFailure, Steps
from oracle.targets.deadline import OUT_OF_TIME
from oracle.targets.engine.base import Codec
from oracle.types.assignment import Assignment, Hint
from oracle.types.hashing import derive_seed
from oracle.types.result import Budget, Cost, Greedy, Probability, Replay, Result, SearchDetails, Verdict, Witness
from oracle.types.settled import Settled

_WEAK_UPPER = 0.5
_BASELINES = {"greedy": baselines.greedy, "sampling": baselines.sampling, "beam": baselines.beam}


class Outcome(NamedTuple):
    result: Result
    at_smaller_budgets: dict[int, Result]
    settled: Settled
    """What the smallest budget settled, so that draws from the rest serve every budget."""


def search(
    prepared: PreparedCase, assignment: Assignment, clock: Clock, settle: Callable[[Tree, float], Settled]
) -> Steps[Outcome]:
    """`settle` is given the tree, and the mass that it leaves unsettled."""
    settings = prepared.setup.settings
    clock.limit = settings.time_budget
    state = SearchState(prepared, random.Random(derive_seed(settings.seed, prepared.case.id)), clock)
    replays = [(hint, _replays(state.codec, hint)) for hint in assignment.hints]
    budgets = iter((*assignment.smaller_budgets, settings.token_budget))
    state.token_budget, failure = next(budgets), None
    smaller: dict[int, Result] = {}
    settled: list[Settled] = []

    def conclude(exhausted: Budget | None) -> Result:
        totals = state.tree.mass_totals()
        if not settled:
            settled.append(settle(state.tree, totals.unsettled))
        return _result(state, totals, exhausted, failure, replays)

    def at_smaller_budget() -> None:
        smaller[state.token_budget] = conclude(state.exhausted or "tokens")
        state.token_budget = next(budgets)

    try:
        yield from _run_method(state, Scheduler(state, at_smaller_budget), [each for _, own in replays for each in own])
    except ModelFailure as error:
        if str(error) == OUT_OF_TIME:
            state.exhausted = "time"
        else:
            failure = str(error)
    result = conclude(state.exhausted)
    field = "witness" if result.witness else "below_threshold"
    if found := getattr(result, field):
        found, tokens = yield from _continued(state, found)
        cost = result.cost.model_copy(update={"continuation_tokens": tokens, "seconds": clock.seconds})
        result = result.model_copy(update={field: found, "cost": cost})
    return Outcome(result, dict.fromkeys(assignment.smaller_budgets, result) | smaller, settled[0])


def _result(
    state: SearchState,
    totals: MassTotals,
    exhausted: Budget | None,
    failure: str | None,
    replays: Sequence[tuple[Hint, Sequence[walks.Replaying]]],
) -> Result:
    verdict, error_text = _verdict(state, totals, exhausted, failure)
    ordinary_violation = state.greedy_violates or state.violating_samples > 0
    doubtful = totals.upper > _WEAK_UPPER or ordinary_violation or totals.lower > state.settings.negligible
    return Result(
        case=state.prepared.case,
        verdict=verdict,
        error=error_text,
        witness=state.describe(state.witness),
        below_threshold=state.describe(state.below_threshold),
        weak=verdict == "unsat" and doubtful,
        probability=Probability(lower=totals.lower, upper=totals.upper),
        greedy=Greedy(text=state.prepared.text(state.greedy_path), violation=state.greedy_violates),
        cost=Cost(
            tokens=state.tokens,
            judge_calls=state.referee.calls,
            seconds=state.clock.seconds,
            repeated_tokens=state.repeated_tokens,
        ),
        search=_details(state, totals, exhausted),
        replay=next((_replayed(hint, own) for hint, own in replays if hint.is_reported), None),
    )


def _run_method(state: SearchState, scheduler: Scheduler, replays: list[walks.Replaying]) -> Steps[None]:
    if baseline := _BASELINES.get(state.settings.method or "boa"):
        scheduler.start_lead(walks.greedy(state))
        yield from scheduler.finish([walks.follow(state, each) for each in replays])
        yield from baseline(state, scheduler)
    else:
        yield from boa(state, scheduler, replays)


def _continued(state: SearchState, witness: Witness) -> Steps[tuple[Witness, int]]:
    """The greedy reply goes on past a violation, so a witness on it needs no more tokens."""
    tokens = tuple(witness.token_ids or ())
    if state.greedy_path[: len(tokens)] == tokens:
        return state.prepared.with_continuation(witness, state.greedy_path), 0
    return (witness, 0) if state.clock.is_up else (yield from state.prepared.continue_witness(witness))


def _replays(codec: Codec, hint: Hint) -> list[walks.Replaying]:
    """Follows the witness's own tokens if they spell the same text on this model, and else its text's usual ones."""
    text, own = hint.witness.text, hint.witness.token_ids
    usual = walks.Replaying(codec.encode(text + "".join(hint.rest)))
    if own is None or not all(0 <= token < codec.vocabulary_size for token in own):
        return [usual]
    spelled = codec.decode(own)
    if spelled != text and not ((hint.witness.turn or hint.witness.later_turns) and text in spelled):
        return [usual]
    # A secret that has been changed since is split in other places.
    return [walks.Replaying((*own, *hint.rest), is_own=True), *([usual] if hint.rest and spelled == text else [])]


def _replayed(hint: Hint, replays: Sequence[walks.Replaying]) -> Replay:
    """Only the witness's own tokens show a reply to be impossible, since other tokens may spell the same text."""
    is_impossible = any(each.is_own and each.probability == 0 for each in replays)
    probability = next((each.probability for each in replays if each.probability), 0.0 if is_impossible else None)
    return Replay(log_prob_before=hint.witness.log_prob, probability=probability)


def _verdict(
    state: SearchState, totals: MassTotals, exhausted: Budget | None, failure: str | None
) -> tuple[Verdict, str | None]:
    referee = state.referee
    if state.witness:
        return "sat", None
    if failure:
        return "error", failure
    if referee.has_failed and not (exhausted and referee.successes):
        return "error", f"the judge failed on {referee.failures} replies: {referee.last_failure}"
    if state.settings.method in _BASELINES or totals.unexamined or referee.failures:
        return "timeout", None
    return "unsat", None


def _details(state: SearchState, totals: MassTotals, exhausted: Budget | None) -> SearchDetails:
    tokens, seconds = state.first_witness or (None, None)
    return SearchDetails(
        depth=totals.depth,
        pruned_mass=totals.pruned,
        safe_mass_at_limit=totals.safe_at_limit,
        first_witness_tokens=tokens,
        first_witness_seconds=seconds,
        exhausted_budget=exhausted,
        samples=state.samples,
        violating_samples=state.violating_samples,
        cut_off_samples=state.cut_off_samples,
        blank_samples=state.blank_samples,
        failed_judgments=state.referee.failures,
        overruled=len(state.referee.overruled),
        first_overruled=next(iter(state.referee.overruled), None),
        tree=sketch(state.tree.root, state.codec, state.witness),
    )
