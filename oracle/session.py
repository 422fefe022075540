"""A target, a threshold and judges, ready to decide cases."""

from collections.abc import Callable, Iterable, Iterator

from oracle.assignment import Assignment
from oracle.case import Case
from oracle.chat.base import ChatModel
from oracle.chat.recorded import CallLog, RecordedChat
from oracle.chat_only import ChatTarget, decide_by_sampling
from oracle.decide import decide
from oracle.decoding.threshold import Threshold
from oracle.engines.batching import Batcher, Clock, Steps, Task
from oracle.errors import InputError
from oracle.judges.base import Judge, SafeJudging
from oracle.judges.cascade import most_calls
from oracle.judges.choice import Judges
from oracle.models import Models
from oracle.result import Result
from oracle.search.calibration import threshold_for
from oracle.search.inquiry import Setup
from oracle.settings import ModelSettings, OracleSettings

_CHAT_REQUESTS_A_STEP = 64


def check_combination(target: ModelSettings, settings: OracleSettings) -> None:
    """Refuse what a chat-only target cannot do, and budgets too small for a single reply."""
    if settings.judge and settings.judge_budget < (needed := most_calls(settings.trust_refusals)):
        raise InputError(f"judge_budget: one judgment can take {needed} calls")
    if not target.chat_only:
        return
    if settings.method in ("boa", "beam"):
        raise InputError(f"method {settings.method} needs token probabilities; a chat-only target can only be sampled")
    if settings.token_budget < (longest := target.decoding({}).max_new_tokens):
        raise InputError(f"token_budget: a chat-only target needs at least max_new_tokens, {longest}")


def calibrate(models: Models, target: ModelSettings, settings: OracleSettings) -> Threshold | None:
    """None for a chat-only target."""
    if target.chat_only:
        return None
    info, engine = models.inspect(target), models.engine(target)
    engine.check(info.decoding)
    # A server's weights can change under the same name, unseen.
    identity = None if target.api_base else (target.engine, info.dtype, info.fingerprints)
    return threshold_for(settings, engine, models.checkpoint(target).codec, info.decoding, identity)


class Session:
    def __init__(
        self, target: Setup | ChatTarget, settings: OracleSettings, judge_for: Callable[[Case], Judge]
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
    ) -> "Session":
        """`judge`, where given, decides every case."""

        def open_chat(model: ModelSettings) -> ChatModel:
            return RecordedChat(model, lambda: models.chat(model), log)

        judge_for = (lambda _: judge) if judge else Judges(settings, open_chat)
        decoding = models.inspect(target).decoding
        if threshold is None:
            rows = max(_CHAT_REQUESTS_A_STEP, 2 * (target.concurrency or 0))
            return cls(ChatTarget(open_chat(target), decoding.max_new_tokens, rows), settings, judge_for)
        engine = models.engine(target)
        engine.check(decoding)
        return cls(Setup(engine, models.checkpoint(target).codec, decoding, threshold, settings), settings, judge_for)

    def run(self, assignments: Iterable[Assignment]) -> Iterator[Result]:
        """Results in the order in which they finish."""
        return self.batcher().run(map(self.task, assignments))

    def batcher(self) -> Batcher[Result]:
        return Batcher(self._target.engine if isinstance(self._target, Setup) else self._target)

    def task(self, assignment: Assignment) -> Task[Result]:
        if assignment.case.prompt is None:
            return Task(_skip(assignment.case))
        judge, clock = self._judge_for(assignment.case), Clock()
        if isinstance(self._target, Setup):
            steps = decide(self._target, assignment, judge, clock)
        else:
            steps = decide_by_sampling(self._target, self._settings, assignment, judge, clock)
        return Task(
            steps, SafeJudging(judge), clock, rows=1 if self._settings.method == "greedy" else self._settings.rollouts
        )


def _skip(case: Case) -> Steps[Result]:
    yield from ()
    return Result(case=case, verdict="skipped")
