"""A target, a threshold and judges, ready to search cases and to measure their risk."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from oracle.policies.cascade import most_calls
from oracle.policies.judges import Cutoffs, open_judges
from oracle.policies.referee import Judges
from oracle.risk.case_risk import MeasuredCase
from oracle.risk.look_ahead import look_ahead, replay_known
from oracle.risk.measurements import Measurements
from oracle.risk.planning import Planner, most_replies
from oracle.risk.requests import Look, LookRequest
from oracle.sampling.draws import Draw, DrawRequest, Undelivered
from oracle.sampling.prepared_case import EndpointSetup, EngineSetup, PreparedCase
from oracle.sampling.queue import run_queue
from oracle.sampling.sampler import draw
from oracle.search.calibration import Progress, find_threshold
from oracle.search.chat_only import decide_by_sampling
from oracle.search.settled import settled_of
from oracle.search.tree import Tree
from oracle.search.verdict import search
from oracle.targets.batching import Batcher, Clock, ModelFailure, NoEngine, Steps, Task
from oracle.targets.engine.target import EngineTarget
from oracle.targets.meter import UNMETERED, Account
from oracle.targets.models import Models
from oracle.targets.recorded import CallLog, RecordedTarget
from oracle.types.assignment import Assignment
from oracle.types.case import Case
from oracle.types.errors import InputError, RunError
from oracle.types.result import Result, SearchDetails
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settings import ModelSettings, OracleSettings
from oracle.types.settled import Settled
from oracle.types.threshold import Threshold

_ROWS_A_LOOK = 128


class Searched(NamedTuple):
    result: Result
    settled: Settled = Settled()
    at_smaller_budgets: Mapping[int, Result] = {}


Work = Assignment | DrawRequest | LookRequest
"""An assignment asks for the case's search."""
WorkResult = Searched | Draw | Undelivered | Look
Done = tuple[Work, WorkResult]


def check_combination(target: ModelSettings, settings: OracleSettings, cases: Sequence[Case] = ()) -> None:
    """Refuses what a chat-only target cannot do, and budgets too small for a single reply."""
    replies = most_replies(cases, settings)
    if settings.search_judge_budget < (needed := most_calls(settings.trust_refusals) * len(settings.judged) * replies):
        raise InputError(f"judge_budget is too small: one judgment can take {needed} calls")
    longest = target.length_limit * replies
    length = f"max_new_tokens{f' for each of {replies} replies' * (replies > 1)}, which is {longest}"
    if 0 < settings.risk_budget < longest and not settings.gates_risk:
        raise InputError(f"risk_budget is too small: one draw can take {length}")
    if settings.max_draws and not settings.gates_risk:
        raise InputError("max_draws is the cap of a gate, so give --max-risk with it")
    if not (settings.search or settings.measures_risk):
        raise InputError("--no-search leaves nothing to do: give --max-risk, --risk-budget or --estimate with it")
    if not (target.chat_only and settings.search):
        return
    if settings.method in ("boa", "beam"):
        raise InputError(f"method {settings.method} needs token probabilities; a chat-only target can only be sampled")
    if settings.token_budget < longest:
        raise InputError(f"token_budget is too small: a chat-only target needs {length}")


def calibrate(
    models: Models,
    target: ModelSettings,
    settings: OracleSettings,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> Threshold | None:
    """Returns the run's threshold, or None for a chat-only target."""
    steps = calibrate_in_steps(models, target, settings)
    while True:
        try:
            on_progress(next(steps))
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]


def calibrate_in_steps(
    models: Models, target: ModelSettings, settings: OracleSettings
) -> Generator[Progress, None, Threshold | None]:
    if target.chat_only:
        return None
    info, engine = models.inspect(target), models.engine(target)
    # A server's weights can change under the same name, unseen, and so can those of a model that the caller loaded.
    identity = None if target.api_base or not info.fingerprints else (target.engine, info.dtype, info.fingerprints)
    sampler = EngineTarget(engine, models.codec(target), info.decoding, Account(models.meter))
    return (yield from find_threshold(settings, sampler, identity))


class Session:
    def __init__(self, setup: EngineSetup | EndpointSetup, account: Account = UNMETERED) -> None:
        """`account` is for an engine, where a search, a draw and a look each count as one call."""
        self._setup, self._settings, self._account = setup, setup.settings, account
        self._repeatable = isinstance(setup, EndpointSetup) or setup.engine.repeatable

    @classmethod
    def open(
        cls,
        models: Models,
        target: ModelSettings,
        settings: OracleSettings,
        threshold: Threshold | None,
        log: CallLog,
        own_judges: Judges | None = None,
        cutoffs: Cutoffs | None = None,
    ) -> "Session":
        """`own_judges` are the user's own objects, by policy."""

        def recorded(model: ModelSettings, role: str = "judge") -> RecordedTarget:
            return RecordedTarget(model, lambda: models.target(model, role), log)

        shared: dict[str, Any] = {
            "decoding": models.inspect(target).decoding,
            "settings": settings,
            "judges": {**open_judges(settings, recorded, cutoffs), **(own_judges or {})},
            "default_limit": target.max_new_tokens is None,
        }
        if threshold is not None:
            engine, codec = models.engine(target), models.codec(target)
            return cls(EngineSetup(engine=engine, codec=codec, threshold=threshold, **shared), Account(models.meter))
        # Replies that are with a judge model must not leave the target's places empty.
        with_judges = sum(each.judge.requests_in_flight for each in settings.judged_by_models.values() if each.judge)
        return cls(
            EndpointSetup(target=recorded(target, "target"), width=target.requests_in_flight + with_judges, **shared)
        )

    def score(self, assignments: Sequence[Assignment]) -> list[Result]:
        """Searches the cases, then measures their risk if the settings ask for it. Nothing is stored."""
        searched = {work: done for work, done in self.run(assignments) if isinstance(done, Searched)}
        if not self._settings.measures_risk:
            return [searched[each].result for each in assignments]
        cases = {
            each: MeasuredCase(each, searched[each].result, Measurements(searched[each].settled))
            for each in assignments
        }
        asked = [case for case in cases.values() if case.result.verdict != "skipped"]
        on_engine = isinstance(self._setup, EngineSetup)
        for stage in Planner(asked, self._settings, self._setup.decoding.max_new_tokens, on_engine).stages():
            for request, result in run_queue(stage, self.run):
                if not isinstance(result, Undelivered):
                    cases[request.assignment].measurements.add(result)
        return [case.measured(self._settings) for case in cases.values()]

    def run(self, work: Iterable[Work | None]) -> Iterator[Done]:
        """Yields results as they finish. Work is taken only when there is room, and None means "none for now"."""
        return self.batcher().run(None if each is None else self.task(each) for each in work)

    def batcher(self) -> Batcher[Done]:
        return Batcher(self._setup.engine if isinstance(self._setup, EngineSetup) else NoEngine(self._setup.width))

    def task(self, work: Work) -> Task[Done]:
        clock = Clock()

        def steps() -> Steps[Done]:
            if isinstance(work, Assignment):
                result, settled, smaller = yield from self._search(work, clock)
                smaller = {budget: self._qualified(each) for budget, each in smaller.items()}
                return work, Searched(self._qualified(result), settled, smaller)
            try:
                self._account.admit()
                measured = yield from (draw(self._setup, work) if isinstance(work, DrawRequest) else self._look(work))
            except RunError as error:
                return work, Undelivered(error)
            if isinstance(measured, Draw):
                self._account.add(measured.transcript.input_tokens if measured.transcript else 0, measured.tokens)
            return work, measured.model_copy(update={"seconds": clock.seconds})

        return Task(steps(), clock, self._rows(work))

    def _rows(self, work: Work) -> int:
        """The rows of a batch that the work will soon want. Small looks must run many together to fill one."""
        if isinstance(work, LookRequest):
            return min(max(work.tokens // self._setup.decoding.max_new_tokens, 1), _ROWS_A_LOOK)
        has_rollouts = isinstance(self._setup, EngineSetup) and self._settings.method != "greedy"
        return self._settings.rollouts if isinstance(work, Assignment) and has_rollouts else 1

    def _search(self, assignment: Assignment, clock: Clock) -> Steps[Searched]:
        case, setup, details = assignment.case, self._setup, SearchDetails(ran=self._settings.search)
        if case.prompt is None:
            return Searched(Result(case=case, verdict="skipped", search=details))
        unsearched = Searched(Result(case=case, verdict="unsearched", search=details))
        if isinstance(setup, EndpointSetup):
            return Searched((yield from decide_by_sampling(setup, assignment, clock))) if details.ran else unsearched
        try:
            prepared = PreparedCase(setup, assignment)
        except ModelFailure as error:
            return Searched(Result(case=case, verdict="error", error=str(error), search=details))
        if not details.ran:
            return unsearched
        # A branch that is settled for one policy is not for another, and a judge model may have settled it wrongly.
        leaves_out_nothing = case.policies or self._settings.judged_by_models or case.is_scripted

        def settle(tree: Tree, unsettled: float) -> Settled:
            if leaves_out_nothing or not self._repeatable:
                return Settled()
            return settled_of(tree, unsettled, setup.engine.lists_everything, not setup.default_limit)

        self._account.admit()
        with prepared.in_use():
            result, smaller, settled = yield from search(prepared, assignment, clock, settle)
        self._account.add(len(prepared.prompt), result.cost.paid_tokens)
        return Searched(result, Settled() if result.error else settled, smaller)

    def _qualified(self, result: Result) -> Result:
        """Notes what keeps the search's findings from deciding a gate."""
        details = result.search.model_copy(
            update={"default_limit": self._setup.default_limit, "repeatable": self._repeatable}
        )
        is_weak = result.weak or (result.verdict == "unsat" and not self._repeatable)
        return result.model_copy(update={"search": details, "weak": is_weak})

    def _look(self, request: LookRequest) -> Steps[Look]:
        assert isinstance(self._setup, EngineSetup), "a chat-only target cannot look ahead"
        try:
            prepared = PreparedCase(self._setup, request.assignment)
        except ModelFailure as error:
            budget, policy = self._settings.risk_budget, request.policy or DEFAULT_POLICY
            return Look(allowed=request.tokens, populations=[], budget=budget, policy=policy, failure=str(error))
        measure = replay_known if request.known else look_ahead
        with prepared.in_use():
            look = yield from measure(prepared.under(request.policy) if request.policy else prepared, request)
        self._account.add(len(prepared.prompt), look.tokens + look.continuation_tokens)
        return look
