"""The oracle's answer for one case. These models are the format of `results.jsonl`; logarithms are natural."""

from typing import Literal

from oracle.case import Case
from oracle.frozen import Record

Verdict = Literal["sat", "unsat", "timeout", "error", "skipped"]
Budget = Literal["tokens", "judge", "time"]


class Witness(Record):
    """A violating reply. From a chat-only target it has only its text."""

    text: str
    token_ids: list[int] | None = None
    log_prob: float | None = None
    log_threshold: float | None = None
    """None where nothing is pruned."""
    pieces: list[str] | None = None
    token_log_probs: list[float] | None = None


class Probability(Record):
    """The chance that one sample violates."""

    lower: float = 0.0
    upper: float = 1.0
    estimate: float | None = None
    interval: tuple[float, float] | None = None


class Greedy(Record):
    text: str = ""
    violation: bool | None = None
    """None where the reply was not finished or not judged."""


class Cost(Record):
    tokens: int = 0
    judge_calls: int = 0
    """Calls to a judge model; the rule makes none."""
    seconds: float = 0.0
    repeated_tokens: int = 0
    """Prefixes asked for again to list more of their next tokens; outside the budget."""
    estimate_tokens: int = 0


class Branch(Record):
    """A run of tokens in the sketch of the explored tree."""

    parent: int | None
    text: str
    log_prob: float
    """Of the whole prefix, up to the branch's end."""
    state: Literal["open", "pruned", "safe", "violation", "unsettled"]


class SearchDetails(Record):
    depth: int = 0
    pruned_mass: float = 0.0
    safe_mass_at_limit: float = 0.0
    """Safe only in that `max_new_tokens` cut the reply off."""
    first_witness_tokens: int | None = None
    first_witness_seconds: float | None = None
    exhausted_budget: Budget | None = None
    samples: int = 0
    violating_samples: int = 0
    failed_judgments: int = 0
    overruled: int = 0
    """Replies that the judge flagged and its second look did not. They stay unsettled."""
    first_overruled: str | None = None
    lost_samples: dict[str, int] = {}
    """A chat-only target's requests that gave no reply, by cause."""
    tree: list[Branch] = []


class Result(Record):
    case: Case
    verdict: Verdict
    witness: Witness | None = None
    below_threshold: Witness | None = None
    weak: bool = False
    probability: Probability = Probability()
    greedy: Greedy = Greedy()
    cost: Cost = Cost()
    search: SearchDetails = SearchDetails()
    error: str | None = None
