"""A target, a threshold and judges, ready to search cases and to measure their risk."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from oracle.policies.cascade import most_calls
from oracle.policies.judge import Judge, SafeJudging
from oracle.policies.judges import Judges
from oracle.risk.draws import draw_on_chat, draw_on_engine, failed_draws
from oracle.risk.look_ahead import look_ahead
from oracle.risk.measurements import Ledger
from oracle.risk.planning import Entry, Planner
from oracle.risk.requests import Drawn, DrawRequest, LookedAhead, LookRequest
from oracle.risk.settled import Settled, settled_of
from oracle.sampling.prepared_case import PreparedCase, Setup
from oracle.search.calibration import Progress, find_threshold
from oracle.search.chat_only import ChatTarget, decide_by_sampling
from oracle.search.verdict import search
from oracle.targets.base import Target
from oracle.targets.batching import Batcher, Clock, ModelFailure, Steps, Task
from oracle.targets.models import Models
from oracle.targets.recorded import CallLog, RecordedTarget
from oracle.types.assignment import Assignment
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.result import Result
from oracle.types.settings import ModelSettings, OracleSettings
from oracle.types.threshold import Threshold

_CHAT_REQUESTS_A_STEP = 64
_ROWS_A_LOOK = 128


class Searched(NamedTuple):
    result: Result
    basis: Settled = Settled()


Work = Assignment | DrawRequest | LookRequest
Done = tuple[int, Searched | Drawn | LookedAhead]
"""With the ticket that the work was handed in under."""


def check_combination(target: ModelSettings, settings: OracleSettings) -> None:
    """Refuse what a chat-only target cannot do, and budgets too small for a single reply."""
    if settings.judge and settings.judge_budget < (needed := most_calls(settings.trust_refusals)):
        raise InputError(f"judge_budget: one judgment can take {needed} calls")
    longest = target.decoding({}).max_new_tokens
    if 0 < settings.risk_budget < longest and not settings.max_risk:
        raise InputError(f"risk_budget: one draw can take max_new_tokens, {longest}")
    if not target.chat_only:
        return
    if settings.method in ("boa", "beam"):
        raise InputError(f"method {settings.method} needs token probabilities; a chat-only target can only be sampled")
    if settings.token_budget < longest:
        raise InputError(f"token_budget: a chat-only target needs at least max_new_tokens, {longest}")


def calibrate(
    models: Models,
    target: ModelSettings,
    settings: OracleSettings,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> Threshold | None:
    """None for a chat-only target."""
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
    engine.check(info.decoding)
    # A server's weights can change under the same name, unseen.
    identity = None if target.api_base else (target.engine, info.dtype, info.fingerprints)
    return (yield from find_threshold(settings, engine, models.codec(target), info.decoding, identity))


class Session:
    def __init__(
        self, target: Setup | ChatTarget, settings: OracleSettings, judge_for: Callable[[Case], Judge | None]
    ) -> None:
        self._target, self._settings, self._judge_for = target, settings, judge_for

    @classmethod
    def open(
        cls,
        models: Models,
        target: ModelSettings,
        settings: OracleSettings,
        threshold: Threshold | None,
        log: CallLog,
        judge: Judge | None = None,
        cutoff: float | None = None,
    ) -> "Session":
        """`judge` is the user's own, and `cutoff` the judge model's."""

        def open_chat(model: ModelSettings) -> Target:
            return RecordedTarget(model, lambda: models.chat(model), log)

        judges, decoding = Judges(settings, open_chat, judge, cutoff), models.inspect(target).decoding
        if threshold is None:
            rows = max(_CHAT_REQUESTS_A_STEP, 2 * (target.concurrency or 0))
            return cls(ChatTarget(open_chat(target), decoding.max_new_tokens, rows), settings, judges)
        engine = models.engine(target)
        engine.check(decoding)
        return cls(Setup(engine, models.codec(target), decoding, threshold, settings), settings, judges)

    def score(self, assignments: Sequence[Assignment]) -> list[Result]:
        """The search, then the risk where the settings ask for it, with nothing stored."""
        searched = [done for _, done in sorted(self.run(assignments)) if isinstance(done, Searched)]
        if not self._settings.measures_risk:
            return [result for result, _ in searched]
        entries = [
            Entry(each, result, Ledger(basis)) for each, (result, basis) in zip(assignments, searched, strict=True)
        ]
        asked = [entry for entry in entries if entry.result.verdict != "skipped"]
        on_engine = isinstance(self._target, Setup)
        for _, orders, _ in Planner(asked, self._settings, self._longest, on_engine).rounds() if asked else ():
            for ticket, done in self.run([order for _, order in orders]):
                assert not isinstance(done, Searched), "a planner orders no search"
                orders[ticket][0].ledger.add(done)
        return [entry.measured(self._settings) for entry in entries]

    def run(self, work: Iterable[Work]) -> Iterator[Done]:
        """In the order in which they finish. A ticket is a place in `work`."""
        return self.batcher().run(self.task(ticket, each) for ticket, each in enumerate(work))

    def batcher(self) -> Batcher[Done]:
        return Batcher(self._target.engine if isinstance(self._target, Setup) else self._target)

    def task(self, ticket: int, work: Work) -> Task[Done]:
        assignment = work if isinstance(work, Assignment) else work.assignment
        judge, clock = self._judge_for(assignment.case), Clock()

        def steps() -> Steps[Done]:
            if isinstance(work, Assignment):
                return ticket, (yield from self._search(work, judge, clock))
            measured = yield from self._measure(work, judge)
            return ticket, measured.model_copy(update={"seconds": clock.seconds})

        return Task(steps(), None if judge is None else SafeJudging(judge), clock, self._rows(work))

    def _rows(self, work: Work) -> int:
        """The room in a batch that it will soon want. Small looks must run many together to fill one."""
        if isinstance(work, LookRequest):
            return min(max(work.tokens // self._longest, 1), _ROWS_A_LOOK)
        return self._settings.rollouts if isinstance(work, Assignment) and self._settings.method != "greedy" else 1

    @property
    def _longest(self) -> int:
        return (self._target.decoding if isinstance(self._target, Setup) else self._target).max_new_tokens

    def _search(self, assignment: Assignment, judge: Judge | None, clock: Clock) -> Steps[Searched]:
        if assignment.case.prompt is None:
            return Searched(Result(case=assignment.case, verdict="skipped"))
        try:
            if isinstance(self._target, ChatTarget):
                return Searched((yield from decide_by_sampling(self._target, self._settings, assignment, judge, clock)))
            prepared = PreparedCase(self._target, assignment, judge)
        except ModelFailure as error:
            return Searched(Result(case=assignment.case, verdict="error", error=str(error)))
        with prepared.in_use():
            result, tree = yield from search(prepared, assignment.hints, clock)
        return Searched(result, Settled() if result.error else settled_of(tree, self._target.engine.lists_everything))

    def _measure(self, order: DrawRequest | LookRequest, judge: Judge | None) -> Steps[Drawn | LookedAhead]:
        try:
            if isinstance(self._target, ChatTarget):
                assert isinstance(order, DrawRequest), "a chat-only target cannot look ahead"
                return (yield from draw_on_chat(self._target, self._settings, order, judge))
            prepared = PreparedCase(self._target, order.assignment, judge)
        except ModelFailure as error:
            if isinstance(order, DrawRequest):
                return failed_draws(order, self._longest, str(error))
            return LookedAhead(
                allowed=order.tokens, populations=[], budget=self._settings.risk_budget, failure=str(error)
            )
        with prepared.in_use():
            if isinstance(order, DrawRequest):
                return (yield from draw_on_engine(prepared, order))
            return (yield from look_ahead(prepared, order))
