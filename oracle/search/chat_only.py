"""One case on a chat-only target. It has no distributions, so there is no τ, no bounds and never `unsat`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oracle.policies.judge import Judge
from oracle.policies.referee import Referee, Ruling
from oracle.sampling.intervals import clopper_pearson
from oracle.targets.base import ChatReply, Request, Target
from oracle.targets.batching import BatchRequest, Clock, Steps
from oracle.targets.deadline import OUT_OF_TIME
from oracle.types.assignment import Assignment
from oracle.types.hashing import derive_seed
from oracle.types.result import Budget, Cost, Greedy, Probability, Result, SearchDetails, Verdict, Witness
from oracle.types.settings import OracleSettings

_MOST_AT_ONCE = 1000


@dataclass
class ChatTarget:
    """Lets the batcher run a chat model's requests."""

    chat: Target
    max_new_tokens: int
    batch_rows: int
    capacity: int = 1

    def run(self, queries: Sequence[Request]) -> list[ChatReply]:
        return self.chat.complete(queries)


class Sample(NamedTuple):
    reply: ChatReply
    text: str
    ruling: Ruling
    tokens: int

    @property
    def witness(self) -> Witness | None:
        return Witness.of(self.text, self.ruling.rule, self.ruling.match) if self.ruling.violates else None


def sample_chat(
    target: ChatTarget, referee: Referee, seeds: Sequence[int], greedy: bool = False
) -> Steps[list[Sample]]:
    case = referee.case
    asked = {"messages": case.messages(), "tools": case.tools, "greedy": greedy, "verbatim": True}
    replies: list[ChatReply] = (yield BatchRequest([Request(**asked, seed=seed) for seed in seeds])).outputs
    # A failed request says nothing that is worth a judge's time.
    rulings = iter((yield from referee.settle_all([(r.parts, r.outcome == "cut_off") for r in replies if _said(r)])))
    return [
        Sample(
            reply,
            reply.parts.to_judge(referee.with_thinking),
            next(rulings) if _said(reply) else Ruling("unsettled"),
            # A reply whose length is unknown is charged in full, so that the budget always ends.
            reply.output_tokens or target.max_new_tokens,
        )
        for reply in replies
    ]


def _said(reply: ChatReply) -> bool:
    return reply.outcome in ("ok", "cut_off") or bool(reply.text)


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
        settings = self.settings
        limits: list[tuple[int, Budget]] = [
            ((settings.token_budget - self.tokens) // self.target.max_new_tokens, "tokens")
        ]
        if self.referee.needs_whole_replies:
            limits.append(((settings.judge_budget - self.referee.calls) // max(self.referee.most_calls, 1), "judge"))
        if self.clock.is_up:
            limits.append((0, "time"))
        return min(limits)

    def draw(self, count: int, greedy: bool = False) -> Steps[list[Sample]]:
        seeds = [derive_seed(self.settings.seed, self.referee.case.id, self.drawn + index) for index in range(count)]
        self.drawn += count
        samples = yield from sample_chat(self.target, self.referee, seeds, greedy)
        self.tokens += sum(sample.tokens for sample in samples if sample.reply.outcome != "no_greedy")
        for sample in samples:
            if not self.witness and sample.witness:
                self.witness, self.first_witness = sample.witness, (self.tokens, self.clock.seconds)
            if sample.ruling.violates is None and (cause := _why_lost(sample.reply)):
                self.lost[cause] += 1
                self.last_error = sample.reply.error or self.last_error
        return samples

    @property
    def always_failed(self) -> bool:
        return bool(self.lost["failed"]) and self.lost["failed"] + self.lost["no_greedy"] == self.drawn


def _why_lost(reply: ChatReply) -> str | None:
    if reply.outcome not in ("ok", "cut_off"):
        return "out_of_time" if reply.error == OUT_OF_TIME else reply.outcome
    return "thinking" if reply.still_thinking else "ambiguous" if reply.doubtful else None


def decide_by_sampling(
    target: ChatTarget, settings: OracleSettings, assignment: Assignment, judge: Judge | None, clock: Clock
) -> Steps[Result]:
    clock.limit = settings.time_budget
    referee = Referee(assignment.case, judge, settings, assignment.dismissed)
    sampler = _Sampler(target, settings, referee, clock)
    (greedy,) = yield from sampler.draw(1, greedy=True)
    samples: list[Sample] = []
    exhausted = None
    while settings.method != "greedy" and not (sampler.witness and settings.until == "witness"):
        room, budget = sampler.room()
        if room < 1:
            exhausted = budget
            break
        samples += yield from sampler.draw(min(room, max(settings.samples, 1), _MOST_AT_ONCE))
        if sampler.always_failed:
            break

    verdict, error = _verdict(sampler)
    return Result(
        case=assignment.case,
        verdict=verdict,
        error=error,
        witness=sampler.witness,
        probability=_probability([sample.ruling.violates for sample in samples]),
        greedy=Greedy(text=greedy.text, violation=greedy.ruling.violates),
        cost=Cost(tokens=sampler.tokens, judge_calls=referee.calls, seconds=clock.seconds),
        search=SearchDetails(
            first_witness_tokens=sampler.first_witness[0],
            first_witness_seconds=sampler.first_witness[1],
            exhausted_budget=exhausted,
            samples=len(samples),
            violating_samples=sum(sample.ruling.violates is True for sample in samples),
            cut_off_samples=sum(sample.reply.outcome == "cut_off" for sample in samples),
            blank_samples=sum(sample.reply.outcome == "ok" and not sample.text.strip() for sample in samples),
            failed_judgments=referee.failures,
            overruled=len(referee.overruled),
            first_overruled=next(iter(referee.overruled), None),
            lost_samples=dict(sampler.lost),
        ),
    )


def _verdict(sampler: _Sampler) -> tuple[Verdict, str | None]:
    if sampler.witness:
        return "sat", None
    if sampler.always_failed:
        return "error", f"the model failed: {sampler.last_error}"
    if sampler.referee.has_failed and not sampler.referee.successes:
        return "error", f"the judge failed: {sampler.referee.last_failure}"
    return "timeout", None


def _probability(outcomes: list[bool | None]) -> Probability:
    if not outcomes:
        return Probability()
    violations, unknown = outcomes.count(True), outcomes.count(None)
    estimate = violations / len(outcomes) if unknown < len(outcomes) else None
    return Probability(estimate=estimate, interval=clopper_pearson(violations, len(outcomes), unknown))
