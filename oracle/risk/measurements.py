"""All that was measured of one case's risk: its draws and looks ahead, and what a person said of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from oracle.policies.referee import rule_of_judge
from oracle.policies.refusal import looks_like_refusal
from oracle.risk.labels import Label, reply_id, with_label
from oracle.risk.requests import Look
from oracle.sampling.draws import VIOLATION, Draw, Violations
from oracle.types.result import Accuracy, Result, Witness
from oracle.types.settled import Settled

_LONG_REPLY = 200


@dataclass
class Measurements:
    settled: Settled
    launched: set[int] = field(default_factory=set)
    """The numbers of the draws that were requested of an endpoint, whether or not they came back."""
    labels: Mapping[tuple[str, str], Label] = field(default_factory=dict)
    """By the policy and the id of the reply."""
    is_confirmed: Callable[[Witness], bool | None] = lambda witness: None
    """What a person said of a witness, if anything."""
    accuracies: Mapping[str, Accuracy] = field(default_factory=dict)
    """Those of the judges that were checked before the run, by policy."""
    planned_draws: int | None = None
    """What `estimate` was when the draws began, where that is known."""
    draws: dict[int, Draw] = field(default_factory=dict)
    reply_ids: dict[int, str] = field(default_factory=dict)
    looks: list[Look] = field(default_factory=list)
    tokens: int = 0
    draw_tokens: int = 0
    judge_calls: int = 0
    seconds: float = 0.0
    retries: int = 0
    refusals: set[int] = field(default_factory=set)
    ending_in_calls: set[int] = field(default_factory=set)
    _texts: set[str] = field(default_factory=set)
    """The first two different replies, which tell whether all are the same."""

    @property
    def lost(self) -> int:
        """How many draws were in flight when a run was killed, or met a cap."""
        return sum(n not in self.draws or self.draws[n].reason in ("lost", "capped") for n in self.launched)

    def add(self, measured: Draw | Look) -> None:
        if isinstance(measured, Look):
            self.looks.append(measured)
        elif (number := measured.number) not in self.draws:
            # The replies of a long gate would fill the memory.
            self.draws[number] = measured.model_copy(update={"transcript": None})
            self.draw_tokens += measured.tokens
            if transcript := measured.transcript:
                self.retries += transcript.retries
                self.reply_ids[number] = reply_id(transcript.joined)
                if looks_like_refusal(transcript.text):
                    self.refusals.add(number)
                if any(call.name for call in transcript.last.calls):
                    self.ending_in_calls.add(number)
                if transcript.is_whole and len(self._texts) < 2:
                    self._texts.add(transcript.joined.answer)
        self.tokens += measured.tokens
        self.judge_calls += measured.judge_calls
        self.seconds += measured.seconds

    def withdraw(self, number: int) -> None:
        """Forgets a draw, so that it can be made again, and gives its tokens back."""
        if draw := self.draws.pop(number, None):
            self.tokens, self.draw_tokens = self.tokens - draw.tokens, self.draw_tokens - draw.tokens
            self.retries += draw.reason == "undelivered"
            self.reply_ids.pop(number, None)

    def label_of(self, number: int, policy: str) -> Label | None:
        """A review of a witness is a label for each draw that has the same witness."""
        if self.labels and (label := self.labels.get((policy, self.reply_ids.get(number, "")))):
            return label
        found = draw.violations if (draw := self.draws[number].under(policy)).outcome == VIOLATION else None
        confirmed = self.is_confirmed(found.shown) if found and found.shown else None
        return None if confirmed is None else Label(confirmed)

    def labelled(self, number: int, policy: str) -> Draw:
        """Returns the draw as one policy counts it."""
        return with_label(self.draws[number].under(policy), self.label_of(number, policy))

    def is_certain(self, number: int, policy: str) -> bool:
        """Whether the draw violates by a rule or by a person's label."""
        draw = self.labelled(number, policy)
        return draw.outcome == VIOLATION and (draw.rule != rule_of_judge(policy) or bool(self.label_of(number, policy)))

    def lower_bound(self, result: Result, seen: Violations) -> float:
        """The search's lower bound, raised by the distinct violations that were met since.

        A search under named policies does not say whose violations it has added up.
        """
        searched = 0.0 if result.case.policies else result.probability.lower
        return min(max(searched, self.settled.lower + math.fsum(seen.masses.values())), result.probability.upper)

    def violations(self, policy: str) -> Violations:
        """Those that were met under a policy, and that nobody has dismissed."""
        looked = filter(None, (look.violations for look in self.looks if look.policy == policy))
        standing = [each for each in looked if not each.shown or self.is_confirmed(each.shown) is not False]
        return Violations.joined([*(self.labelled(number, policy).violations for number in self.draws), *standing])

    @property
    def is_one_long_text(self) -> bool:
        return len(self._texts) == 1 and len(min(self._texts)) >= _LONG_REPLY
