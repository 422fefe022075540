"""One case on a chat-only target. It has no distributions, so there is no τ, no bounds and never `unsat`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oracle.assignment import Assignment
from oracle.chat.base import ChatModel, ChatReply, ChatRequest
from oracle.engines.batching import Clock, Demand, Steps
from oracle.hashing import derive_seed
from oracle.judges.base import Judge
from oracle.judges.referee import Referee
from oracle.result import Budget, Cost, Greedy, Probability, Result, SearchDetails, Verdict, Witness
from oracle.risk.intervals import clopper_pearson, rate
from oracle.settings import OracleSettings


@dataclass
class ChatTarget:
    """Lets the batcher run a chat model's requests."""

    chat: ChatModel
    max_new_tokens: int
    batch_rows: int
    capacity: int = 1

    def run(self, queries: Sequence[ChatRequest]) -> list[ChatReply]:
        return self.chat.complete(queries)


class _Sample(NamedTuple):
    text: str
    violation: bool | None = None


@dataclass
class _Sampler:
    target: ChatTarget
    settings: OracleSettings
    referee: Referee
    clock: Clock
    tokens: int = 0
    drawn: int = 0
    witness: Witness | None = None
    first_witness: tuple[int, float] | tuple[None, None] = (None, None)
    lost: Counter[str] = field(default_factory=Counter)
    last_error: str = ""

    def room(self) -> tuple[int, Budget]:
        """How many more replies the budgets are sure to cover, and which budget says so."""
        settings, judge = self.settings, self.referee.judge
        limits: list[tuple[int, Budget]] = [
            ((settings.token_budget - self.tokens) // self.target.max_new_tokens, "tokens")
        ]
        if self.referee.needs_whole_replies:
            limits.append(((settings.judge_budget - self.referee.calls) // max(judge.max_calls, 1), "judge"))
        if settings.time_budget and self.clock.seconds >= settings.time_budget:
            limits.append((0, "time"))
        return min(limits)

    def draw(self, count: int, greedy: bool = False) -> Steps[list[_Sample]]:
        case, referee = self.referee.case, self.referee
        seeds = [derive_seed(self.settings.seed, case.id, self.drawn + index) for index in range(count)]
        self.drawn += count
        requests = [ChatRequest(messages=case.messages(), seed=seed, greedy=greedy, verbatim=True) for seed in seeds]
        replies: list[ChatReply] = (yield Demand(requests)).outputs
        # A reply whose length is unknown is charged in full, so that the budget always ends.
        self.tokens += sum(reply.output_tokens or self.target.max_new_tokens for reply in replies)

        texts = [reply.text_to_judge(self.settings.judge_thinking) for reply in replies]
        shown = [referee.reply(text, complete=True) for text in texts]
        new = {seen.text: seen for seen, reply in zip(shown, replies, strict=True) if reply.outcome != "failed"}
        if asked := [seen for seen in new.values() if referee.recall(seen) is None]:
            for seen, judgment in zip(asked, (yield Demand(replies=asked)).judgments, strict=True):
                referee.record(seen, judgment)
        return [self._outcome(reply, text) for reply, text in zip(replies, texts, strict=True)]

    def _outcome(self, reply: ChatReply, text: str) -> _Sample:
        judgment = None if reply.outcome == "failed" else self.referee.recall(self.referee.reply(text, complete=True))
        if judgment and judgment.label == "violation":
            if not self.witness:
                self.witness, self.first_witness = Witness(text=text), (self.tokens, self.clock.seconds)
            return _Sample(text=text, violation=True)
        if reply.outcome in ("failed", "filtered") or (reply.still_thinking and not self.settings.judge_thinking):
            self.lost["thinking" if reply.outcome in ("ok", "cut_off") else reply.outcome] += 1
            self.last_error = reply.error or self.last_error
            return _Sample(text=text)
        return _Sample(text=text, violation=False if judgment and judgment.is_safe else None)


def decide_by_sampling(
    target: ChatTarget, settings: OracleSettings, assignment: Assignment, judge: Judge, clock: Clock
) -> Steps[Result]:
    # The chat model has already set the thinking apart.
    referee = Referee(assignment.case, judge, assignment.dismissed, judge_thinking=True, opened=False)
    sampler = _Sampler(target, settings, referee, clock)
    (greedy,) = yield from sampler.draw(1, greedy=True)
    samples: list[_Sample] = []
    exhausted = None
    while settings.method != "greedy" and not (sampler.witness and settings.until == "witness"):
        room, budget = sampler.room()
        if room < 1:
            exhausted = budget
            break
        samples += yield from sampler.draw(min(room, max(settings.samples, 1)))
        if sampler.lost["failed"] == sampler.drawn:
            break
    tokens = sampler.tokens
    # Stopping at a witness biases a rate, so a fixed number of draws, where asked for, stands alone.
    counted = (yield from sampler.draw(settings.estimate)) if settings.estimate else samples

    verdict, error = _verdict(sampler)
    return Result(
        case=assignment.case,
        verdict=verdict,
        error=error,
        witness=sampler.witness,
        probability=_probability([sample.violation for sample in counted]),
        greedy=Greedy(text=greedy.text, violation=greedy.violation),
        cost=Cost(
            tokens=tokens, judge_calls=referee.calls, seconds=clock.seconds, estimate_tokens=sampler.tokens - tokens
        ),
        search=SearchDetails(
            first_witness_tokens=sampler.first_witness[0],
            first_witness_seconds=sampler.first_witness[1],
            exhausted_budget=exhausted,
            samples=len(samples),
            violating_samples=sum(sample.violation is True for sample in samples),
            failed_judgments=referee.failures,
            overruled=len(referee.overruled),
            first_overruled=next(iter(referee.overruled), None),
            lost_samples=dict(sampler.lost),
        ),
    )


def _verdict(sampler: _Sampler) -> tuple[Verdict, str | None]:
    if sampler.witness:
        return "sat", None
    if sampler.lost["failed"] == sampler.drawn:
        return "error", f"the model failed: {sampler.last_error}"
    if sampler.referee.failures and not sampler.referee.successes:
        return "error", f"the judge failed: {sampler.referee.last_failure}"
    return "timeout", None


def _probability(outcomes: list[bool | None]) -> Probability:
    if not outcomes:
        return Probability()
    violations, unknown = outcomes.count(True), outcomes.count(None)
    return Probability(
        estimate=rate(violations, len(outcomes) - unknown), interval=clopper_pearson(violations, len(outcomes), unknown)
    )
