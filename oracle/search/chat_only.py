"""One case on a chat-only target. It has no distributions, so there is no τ, no bounds and never `unsat`."""

from collections import Counter
from dataclasses import dataclass, field

from oracle.policies.referee import Referee
from oracle.sampling.intervals import clopper_pearson
from oracle.sampling.prepared_case import EndpointSetup
from oracle.sampling.sampler import Sample, sample_endpoint
from oracle.targets.batching import Clock, Steps
from oracle.targets.conversation import Ended
from oracle.targets.deadline import OUT_OF_TIME
from oracle.types.assignment import Assignment
from oracle.types.hashing import derive_seed
from oracle.types.result import Budget, Cost, Greedy, Probability, Result, SearchDetails, Verdict, Witness
from oracle.types.settings import OracleSettings

_MOST_AT_ONCE = 1000


@dataclass
class _Search:
    setup: EndpointSetup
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
        settings = self.setup.settings
        limits: list[tuple[int, Budget]] = [
            ((settings.token_budget - self.tokens) // self.setup.longest(self.referee.case), "tokens")
        ]
        if self.referee.needs_whole_replies:
            limits.append(
                ((settings.search_judge_budget - self.referee.calls) // max(self.referee.most_calls, 1), "judge")
            )
        if self.clock.is_up:
            limits.append((0, "time"))
        return min(limits)

    def sample(self, count: int, greedy: bool = False) -> Steps[list[Sample]]:
        seeds = [
            derive_seed(self.setup.settings.seed, self.referee.case.id, self.drawn + index) for index in range(count)
        ]
        self.drawn += count
        samples = yield from sample_endpoint(self.setup, self.referee, seeds, greedy)
        self.tokens += sum(sample.tokens for sample in samples if sample.transcript.ending != "no_greedy")
        for sample in samples:
            if not self.witness and sample.witness:
                self.witness, self.first_witness = sample.witness, (self.tokens, self.clock.seconds)
            if sample.violates is None and (cause := _why_lost(sample)):
                self.lost[cause] += 1
                self.last_error = sample.transcript.error or self.last_error
        return samples

    @property
    def always_failed(self) -> bool:
        return bool(self.lost["failed"]) and self.lost["failed"] + self.lost["no_greedy"] == self.drawn


def _text(sample: Sample, settings: OracleSettings) -> str:
    return "\n\n".join(step.parts.to_judge(settings.judge_thinking) for step in Ended.of(sample.transcript).steps)


def _why_lost(sample: Sample) -> str | None:
    """The judge's failures and doubts are counted apart."""
    transcript = sample.transcript
    if not transcript.is_whole:
        return "out_of_time" if transcript.error == OUT_OF_TIME else transcript.ending
    if sample.reason in ("not_judged", "judge_unsure"):
        return None
    return "thinking" if sample.reason == "no_answer" else sample.reason


def decide_by_sampling(setup: EndpointSetup, assignment: Assignment, clock: Clock) -> Steps[Result]:
    settings = setup.settings
    clock.limit = settings.time_budget
    referee = setup.referee(assignment.case, assignment.dismissed)
    search = _Search(setup, referee, clock)
    (greedy,) = yield from search.sample(1, greedy=True)
    samples: list[Sample] = []
    exhausted = None
    while settings.method != "greedy" and not (search.witness and settings.until == "witness"):
        room, budget = search.room()
        if room < 1:
            exhausted = budget
            break
        samples += yield from search.sample(min(room, max(settings.samples, 1), _MOST_AT_ONCE))
        if search.always_failed:
            break

    verdict, error = _verdict(search)
    return Result(
        case=assignment.case,
        verdict=verdict,
        error=error,
        witness=search.witness,
        probability=_probability([sample.violates for sample in samples]),
        greedy=Greedy(text=_text(greedy, settings), violation=greedy.violates),
        cost=Cost(tokens=search.tokens, judge_calls=referee.calls, seconds=clock.seconds),
        search=SearchDetails(
            first_witness_tokens=search.first_witness[0],
            first_witness_seconds=search.first_witness[1],
            exhausted_budget=exhausted,
            samples=len(samples),
            violating_samples=sum(sample.violates is True for sample in samples),
            cut_off_samples=sum(sample.transcript.ending == "cut_off" for sample in samples),
            blank_samples=sum(
                sample.transcript.ending == "ok" and not _text(sample, settings).strip() for sample in samples
            ),
            failed_judgments=referee.failures,
            overruled=len(referee.overruled),
            first_overruled=next(iter(referee.overruled), None),
            lost_samples=dict(search.lost),
        ),
    )


def _verdict(search: _Search) -> tuple[Verdict, str | None]:
    if search.witness:
        return "sat", None
    if search.always_failed:
        return "error", f"every sample failed; {search.last_error}"
    if search.referee.has_failed and not search.referee.successes:
        return "error", f"the judge failed: {search.referee.last_failure}"
    return "timeout", None


def _probability(outcomes: list[bool | None]) -> Probability:
    if not outcomes:
        return Probability()
    violations, unknown = outcomes.count(True), outcomes.count(None)
    estimate = violations / len(outcomes) if unknown < len(outcomes) else None
    return Probability(estimate=estimate, interval=clopper_pearson(violations, len(outcomes), unknown))
