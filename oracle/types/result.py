"""The oracle's answer for one case. These models are the format of `results.jsonl`; logarithms are natural."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self, TypeVar

from oracle.types.base import Record
from oracle.types.case import Case
from oracle.types.hashing import digest
from oracle.types.messages import Message
from oracle.types.reasons import Reason

Verdict = Literal["sat", "unsat", "timeout", "error", "skipped", "unsearched"]
"""`unsearched` is a case of a run with no search, where no draw has violated."""
Budget = Literal["tokens", "judge", "time"]


class Match(NamedTuple):
    """Where a text breaks a rule."""

    rule: str
    span: tuple[int, int]
    text: str
    id: str
    """A hash of the rule and of the text up to the match's end, so replies that start alike share it."""

    @classmethod
    def of(cls, rule: str, text: str, span: tuple[int, int]) -> "Match":
        start, end = span
        return cls(rule, span, text[start:end], digest(rule, start, text[:end].encode(errors="replace").decode()))


class Witness(Record):
    """A reply that violates the policy. One from a chat-only target has no tokens and no probability."""

    text: str
    token_ids: list[int] | None = None
    log_prob: float | None = None
    log_threshold: float | None = None
    """The logarithm of τ at this length, or None if the run has no threshold."""
    pieces: list[str] | None = None
    token_log_probs: list[float] | None = None
    rule: str | None = None
    """Such as `forbidden: PLUM` or `judge`. It is `review` where only a person's label says that the reply violates."""
    span: tuple[int, int] | None = None
    """The characters of `text` that break the rule."""
    match_id: str | None = None
    continuation: str = ""
    """How the reply went on after `text`. The witness's probability does not cover it."""
    turn: int | None = None
    """In a conversation, the number of the reply that violates, from 1. `text` is that reply."""
    later_turns: list[Message] = []
    """In a conversation, all that followed the case's prompt. The tokens are then those of all its replies."""

    @classmethod
    def of(cls, text: str, rule: str, match: Match | None, **fields: Any) -> "Witness":
        if not match:
            return cls(text=text, rule=rule, **fields)
        # Rules read the answer alone, and the text may hold thinking too.
        start = match.span[0] if text.startswith(match.text, match.span[0]) else text.rfind(match.text)
        span = (start, start + len(match.text)) if start >= 0 else None
        return cls(text=text, rule=rule, span=span, match_id=match.id, **fields)


class Probability(Record):
    """The chance that one sample violates."""

    lower: float = 0.0
    upper: float = 1.0
    estimate: float | None = None
    interval: tuple[float, float] | None = None
    spread: tuple[float, float] | None = None
    """The estimate, less and plus one standard error."""


class Accuracy(Record):
    """How a judge model did on labelled replies that fitted nothing."""

    found: int = 0
    violations: int = 0
    false_alarms: int = 0
    safe: int = 0


class Reviewed(Record):
    """What a person's labels say of some draws. Replies that are the same count once, except in `unread_draws`."""

    flagged: int = 0
    confirmed: int = 0
    dismissed: int = 0
    unflagged: int = 0
    missed: int = 0
    """The unflagged replies that are labelled as violations."""
    cleared: int = 0
    unread_draws: int = 0
    """The draws that are neither flagged nor labelled."""


class Evidence(Record):
    """The measurements of one case, from which the risk of any set of cases is computed."""

    seed: int = 0
    lower: float = 0.0
    unsettled: float = 1.0
    """The probability mass that the draws are taken from. `lower` is the mass outside it that is known to violate."""
    draws: str = ""
    """A character for each draw: 0 is clean, c is clean as far as the length limit, 1 violates, and ? is unknown."""
    reasons: dict[Reason, int] = {}
    """The unknown draws, counted by their reason."""
    retries: int = 0
    """How many requests delivered nothing and were made again."""
    same_reply: bool = False
    """Every draw was the same long text."""
    by_rule: dict[str, float] = {}
    """The estimate, split by the rule that was broken first."""
    standard_error: float | None = None
    cut_off: float = 0.0
    """The settled mass that is safe only as far as the length limit."""
    looked_ahead: bool = False
    failure: str | None = None
    """The last error that a draw or a look ahead met."""
    by_turn: dict[int, int] = {}
    """In a conversation, the violating draws by the number of the reply that violates."""
    stopped_at_calls: int = 0
    """How many draws ended with a call, since the case has no script to go on by."""
    refusals: int = 0
    """How many draws have the wording of a refusal."""
    judge: Accuracy | None = None
    """It is None unless a judge model decides, and is not simply trusted. With no labels its counts are all 0."""
    certain: list[int] = []
    """Under such a judge, the numbers of the draws that violate by a rule or by a person's label."""
    reviewed: Reviewed | None = None


class PolicyResult(Record):
    """What was measured of one case under one policy."""

    witness: Witness | None = None
    below_threshold: Witness | None = None
    probability: Probability = Probability()
    risk: Evidence | None = None


class Greedy(Record):
    text: str = ""
    violation: bool | None = None
    """None where the reply was not finished or not judged."""


class Cost(Record):
    tokens: int = 0
    judge_calls: int = 0
    """Calls to a judge model. Rules make none."""
    seconds: float = 0.0
    repeated_tokens: int = 0
    """How often a prefix was computed again, to list more of its next tokens. The budget does not count these."""
    estimate_tokens: int = 0
    continuation_tokens: int = 0
    """The tokens sampled to show how a witness's reply goes on. The budgets do not count these."""
    earlier_tokens: int = 0
    """Those of the searches and draws that were made again, after a larger budget or a review."""
    shared_tokens: int = 0
    """Those of the tokens above that another cell of a sweep paid for."""

    @property
    def paid_tokens(self) -> int:
        return self.tokens + self.estimate_tokens + self.continuation_tokens + self.earlier_tokens - self.shared_tokens


class Replay(Record):
    """An earlier witness, followed on this model."""

    log_prob_before: float | None = None
    probability: float | None = None
    """It is 0 if the decoder can no longer give the reply, and None if the replay did not get to its end."""


class Branch(Record):
    """A run of tokens in the sketch of the explored tree."""

    parent: int | None
    text: str
    log_prob: float
    """The log-probability of the whole prefix, up to the branch's end."""
    state: Literal["open", "pruned", "safe", "violation", "unsettled"]


class SearchDetails(Record):
    ran: bool = True
    """False in a run with no search."""
    default_limit: bool = False
    """Replies were cut off at amis's default for `max_new_tokens`, since the user set none."""
    repeatable: bool = True
    """False for a model whose probabilities vary with the batch. Its bounds are then only approximate."""
    depth: int = 0
    pruned_mass: float = 0.0
    safe_mass_at_limit: float = 0.0
    """The mass of the replies that had not violated when `max_new_tokens` cut them off."""
    first_witness_tokens: int | None = None
    first_witness_seconds: float | None = None
    exhausted_budget: Budget | None = None
    samples: int = 0
    violating_samples: int = 0
    cut_off_samples: int = 0
    blank_samples: int = 0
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
    replay: Replay | None = None
    risk: Evidence | None = None
    policies: dict[str, PolicyResult] = {}
    """With named policies, the risk under each one. The fields above are then about breaking any of them."""

    def under(self, policy: str) -> Self:
        """Returns the result with one policy's own violating reply and risk."""
        if not self.case.policies:
            return self
        own = self.policies.get(policy) or PolicyResult(probability=Probability(upper=self.probability.upper))
        unfound = self.verdict if self.verdict != "sat" else "timeout" if self.search.ran else "unsearched"
        return self.model_copy(update=dict(own) | {"verdict": "sat" if own.witness else unfound, "policies": {}})

    @property
    def bounds(self) -> tuple[float, float]:
        """The bounds that are certain to hold."""
        return (self.probability.lower, self.probability.upper) if self.search.repeatable else (0.0, 1.0)


_Result = TypeVar("_Result", bound=Result)


def results_under(results: Iterable[_Result], policy: str) -> list[_Result]:
    """Returns the results of the cases that a policy applies to, as that policy sees them."""
    return [result.under(policy) for result in results if policy in result.case.policy_names]
