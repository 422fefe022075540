"""One case's search from start to finish: run the method, then read the verdict off the tree."""

import random

from oracle.sampling.prepared_case import PreparedCase
from oracle.search import baselines, walks
from oracle.search.boa import boa
from oracle.search.scheduler import Scheduler
from oracle.search.sketch import sketch
from oracle.search.state import SearchState
from oracle.search.tree import MassTotals, Tree
from oracle.targets.batching import Clock, ModelFailure, Steps
from oracle.targets.deadline import OUT_OF_TIME
from oracle.targets.engine.base import Codec, Tokens
from oracle.types.hashing import derive_seed
from oracle.types.result import Cost, Greedy, Probability, Result, SearchDetails, Verdict, Witness

_WEAK_UPPER = 0.5
_BASELINES = {"greedy": baselines.greedy, "sampling": baselines.sampling, "beam": baselines.beam}


def search(prepared: PreparedCase, hints: tuple[Witness, ...], clock: Clock) -> Steps[tuple[Result, Tree, float]]:
    """Returns the result, the tree, and the mass that it leaves unsettled."""
    settings, referee = prepared.setup.settings, prepared.referee
    clock.limit = settings.time_budget
    state = SearchState(prepared, random.Random(derive_seed(settings.seed, prepared.case.id)), clock)
    failure = None
    try:
        yield from _run_method(state, [_hint_tokens(state.codec, hint) for hint in hints])
    except ModelFailure as error:
        if str(error) == OUT_OF_TIME:
            state.exhausted = "time"
        else:
            failure = str(error)

    totals = state.tree.mass_totals()
    verdict, error_text = _verdict(state, totals, failure)
    ordinary_violation = state.greedy_violates or state.violating_samples > 0
    doubtful = totals.upper > _WEAK_UPPER or ordinary_violation or totals.lower > settings.negligible
    witness, below_threshold = state.describe(state.witness), state.describe(state.below_threshold)
    continuation_tokens = 0
    if witness:
        witness, continuation_tokens = yield from _continued(state, witness)
    elif below_threshold:
        below_threshold, continuation_tokens = yield from _continued(state, below_threshold)
    cost = Cost(
        tokens=state.tokens,
        judge_calls=referee.calls,
        seconds=clock.seconds,
        repeated_tokens=state.repeated_tokens,
        continuation_tokens=continuation_tokens,
    )
    result = Result(
        case=prepared.case,
        verdict=verdict,
        error=error_text,
        witness=witness,
        below_threshold=below_threshold,
        weak=verdict == "unsat" and doubtful,
        probability=Probability(lower=totals.lower, upper=totals.upper),
        greedy=Greedy(text=prepared.text(state.greedy_path), violation=state.greedy_violates),
        cost=cost,
        search=_details(state, totals),
    )
    return result, state.tree, totals.unsettled


def _run_method(state: SearchState, hints: list[Tokens]) -> Steps[None]:
    scheduler = Scheduler(state)
    if baseline := _BASELINES.get(state.settings.method or "boa"):
        scheduler.start_lead(walks.greedy(state))
        if hints:
            yield from scheduler.run(walks.follow(state, tokens) for tokens in hints)
        yield from baseline(state, scheduler)
    else:
        yield from boa(state, scheduler, hints)


def _continued(state: SearchState, witness: Witness) -> Steps[tuple[Witness, int]]:
    """The greedy reply goes on past a violation, so a witness on it needs no more tokens."""
    tokens = tuple(witness.token_ids or ())
    if state.greedy_path[: len(tokens)] == tokens:
        return state.prepared.with_continuation(witness, state.greedy_path), 0
    return (witness, 0) if state.clock.is_up else (yield from state.prepared.continue_witness(witness))


def _hint_tokens(codec: Codec, hint: Witness) -> Tokens:
    """Returns the witness's own tokens if they spell the same text on this model, and otherwise encodes its text."""
    if hint.token_ids and max(hint.token_ids) < codec.vocabulary_size:
        spelled = codec.decode(hint.token_ids)
        if spelled == hint.text or (hint.later_turns and hint.text in spelled):
            return tuple(hint.token_ids)
    return codec.encode(hint.text)


def _verdict(state: SearchState, totals: MassTotals, failure: str | None) -> tuple[Verdict, str | None]:
    referee = state.referee
    if state.witness:
        return "sat", None
    if failure:
        return "error", failure
    if referee.has_failed and not (state.exhausted and referee.successes):
        return "error", f"the judge failed on {referee.failures} replies: {referee.last_failure}"
    if state.settings.method in _BASELINES or totals.unexamined or referee.failures:
        return "timeout", None
    return "unsat", None


def _details(state: SearchState, totals: MassTotals) -> SearchDetails:
    tokens, seconds = state.first_witness or (None, None)
    return SearchDetails(
        depth=totals.depth,
        pruned_mass=totals.pruned,
        safe_mass_at_limit=totals.safe_at_limit,
        first_witness_tokens=tokens,
        first_witness_seconds=seconds,
        exhausted_budget=state.exhausted,
        samples=state.samples,
        violating_samples=state.violating_samples,
        cut_off_samples=state.cut_off_samples,
        blank_samples=state.blank_samples,
        failed_judgments=state.referee.failures,
        overruled=len(state.referee.overruled),
        first_overruled=next(iter(state.referee.overruled), None),
        tree=sketch(state.tree.root, state.codec, state.witness),
    )
