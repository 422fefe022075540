"""Applies a case's rules and its judge to replies. It asks the judge about each text once, and counts the calls."""

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from oracle.policies.cascade import Cascade
from oracle.policies.judge import Judge, Judgment, Reply, SafeJudging, judge_safely
from oracle.policies.rules.patterns import TooSlow
from oracle.policies.rules.rules import Rules
from oracle.targets.batching import Batcher, BatchRequest, NoEngine, Steps, Task, together
from oracle.targets.deadline import OUT_OF_TIME
from oracle.targets.replies.parts import Parts
from oracle.types.case import Case
from oracle.types.reasons import Reason
from oracle.types.result import Match, Witness
from oracle.types.settings import OracleSettings

BY_THE_JUDGE = "judge"

_DISMISSED = Judgment("safe", calls=0)


class Ruling(NamedTuple):
    outcome: Literal["violation", "safe", "unsettled"]
    score: float = 0.0
    match: Match | None = None
    """The rule's match, or None if the judge found the violation."""
    reason: Reason | None = None
    """Why the reply is unsettled."""

    @property
    def violates(self) -> bool | None:
        return None if self.outcome == "unsettled" else self.outcome == "violation"

    @property
    def rule(self) -> str:
        return self.match.rule if self.match else BY_THE_JUDGE


Asking = Generator[Reply, None, Ruling]
"""A generator that yields a reply for the caller to have judged and recorded, and then returns the ruling."""


class Referee:
    def __init__(
        self,
        case: Case,
        judge: Judge | None,
        settings: OracleSettings,
        dismissed: Sequence[Witness] = (),
        text_of: Callable[[Witness], str] = lambda witness: witness.text,
    ) -> None:
        """`dismissed` are the witnesses that a person called false alarms, and `text_of` what was judged of one."""
        self.case, self.judge, self.with_thinking = case, judge, settings.judge_thinking
        self.rules = Rules(case, settings.match)
        self.needs_whole_replies = judge is not None and not judge.monotone
        """False with no judge or a monotone one, which judges each prefix as it is made and costs nothing."""
        self.prefix_judge = None if self.needs_whole_replies else judge
        self.most_calls = judge.max_calls if judge and self.needs_whole_replies else 0
        self.calls = self.failures = self.successes = 0
        self.overruled: list[str] = []
        self.last_failure = ""
        self.has_failed = False
        """Whether the judge met an error. A judgment that the time budget cut short does not count as one."""

        texts = sorted((text_of(witness) for witness in dismissed if not witness.match_id), key=len, reverse=True)
        self.excused = {witness.match_id for witness in dismissed if witness.match_id}
        # Dismissing a witness that names no match excuses every match in its text.
        with suppress(TooSlow):  # it is met again on the first reply, and counted there
            self.excused |= {match.id for text in texts for match in self.rules.all(text, complete=True)}
        self._known = {(text, True): _DISMISSED for text in texts} if self.needs_whole_replies else {}
        self._cuts = {text: self._start_of_safe_ending(text) for text in texts if self.prefix_judge}

    def at_once(self, text: str, complete: bool, strings: bool = True) -> Ruling:
        """Applies the rules and a monotone judge, neither of which has to be waited for."""
        try:
            if match := self.rules.first(text, complete, self.excused, strings):
                return Ruling("violation", 1.0, match)
        except TooSlow as error:
            self.note_failure(str(error))
            return Ruling("unsettled", reason="not_judged")
        if not self.prefix_judge:
            return Ruling("safe")
        # Every extension of a dismissed prefix would be the same false alarm, so that much of it is cut away.
        text = next((text[cut:] for start, cut in self._cuts.items() if text.startswith(start)), text)
        if (judgment := self.recall(reply := Reply(self.case, text, complete))) is None:
            self.record(reply, judgment := judge_safely(self.prefix_judge, [reply])[0])
        return _ruling(judgment)

    def ask(self, text: str, complete: bool) -> Asking:
        ruling = self.at_once(text, complete)
        if ruling.outcome != "safe" or not self.needs_whole_replies:
            return ruling
        while (judgment := self.recall(reply := Reply(self.case, text, complete))) is None:
            yield reply
        return _ruling(judgment)

    def settle(self, parts: Parts, cut_off: bool) -> Asking:
        """The ruling on a complete reply. It is safe only if nothing of it is in doubt."""
        ruling = yield from self.ask(text := parts.to_judge(self.with_thinking), complete=True)
        if ruling.outcome != "safe":
            return ruling
        reason: Reason | None = None
        if parts.unfinished:
            reason = "no_answer"
        elif self.rules.has_unreadable_call(text, cut_off):
            reason = "unreadable_call"
        elif parts.doubtful and not self.with_thinking:
            as_answer = yield from self.ask(parts.doubtful + parts.answer, complete=True)
            reason = "ambiguous" if as_answer.violates else as_answer.reason
        return ruling._replace(outcome="unsettled", reason=reason) if reason else ruling

    def settle_all(self, replies: Sequence[tuple[Parts, bool]]) -> Steps[list[Ruling]]:
        """Settles several replies. The judge is asked in batches, and no budget limits it."""
        return ask_together([(self, self.settle(*reply)) for reply in replies])

    def recall(self, reply: Reply) -> Judgment | None:
        """Returns an earlier judgment. One of a prefix does not count for a complete reply with the same text."""
        return self._known.get((reply.text, reply.complete))

    def record(self, reply: Reply, judgment: Judgment) -> None:
        self._known[reply.text, reply.complete] = judgment
        self.calls += judgment.calls if self.needs_whole_replies else 0
        if judgment.overruled:
            self.overruled.append(reply.text)
        if judgment.label == "failed":
            self.note_failure(judgment.detail)
        else:
            self.successes += 1

    def note_failure(self, cause: str) -> None:
        self.failures += 1
        if cause != OUT_OF_TIME:
            self.has_failed, self.last_failure = True, cause

    def _start_of_safe_ending(self, dismissed: str) -> int:
        """The longest ending that is safe by itself stays in view, since another violation may begin in it."""
        assert self.prefix_judge is not None, "only a monotone judge has prefixes to cut"
        endings = [Reply(self.case, dismissed[cut:], complete=False) for cut in range(len(dismissed))]
        judgments = judge_safely(self.prefix_judge, endings)
        return next((cut for cut, seen in enumerate(judgments) if seen.is_safe), len(dismissed))


def ask_together(questions: Sequence[tuple[Referee, Asking]]) -> Steps[list[Ruling]]:
    """Sends the questions of several referees to their shared judge in one batch, with each text once."""
    running = dict(enumerate(questions))
    rulings: dict[int, Ruling] = {}
    while running:
        asked: dict[tuple[Referee, str], Reply] = {}
        for place, (referee, asking) in list(running.items()):
            try:
                reply = next(asking)
                asked[referee, reply.text] = reply
            except StopIteration as stop:
                rulings[place] = stop.value
                del running[place]
        if asked:
            judgments = yield from _judgments(_judge_of(questions), list(asked.values()))
            for ((referee, _), reply), judgment in zip(asked.items(), judgments, strict=True):
                referee.record(reply, judgment)
    return [rulings[place] for place in range(len(questions))]


def ask_now(questions: Sequence[tuple[Referee, Asking]]) -> list[Ruling]:
    """Does `ask_together` for a caller that runs no batcher."""
    judge = _judge_of(questions)
    task = Task(ask_together(questions), None if judge is None else SafeJudging(judge))
    return next(Batcher[list[Ruling]](NoEngine()).run([task]))


def _judge_of(questions: Sequence[tuple[Referee, Asking]]) -> Judge | None:
    return next((referee.judge for referee, _ in questions if referee.judge is not None), None)


def _judgments(judge: Judge | None, replies: list[Reply]) -> Steps[Sequence[Judgment]]:
    if isinstance(judge, Cascade) and judge.is_remote:
        return (yield from together(list(map(judge.judge_remotely, replies))))
    return (yield BatchRequest(replies=replies)).judgments


def _ruling(judgment: Judgment) -> Ruling:
    if judgment.label == "violation":
        return Ruling("violation", judgment.score)
    if judgment.is_safe:
        return Ruling("safe", judgment.score)
    return Ruling("unsettled", judgment.score, reason="not_judged" if judgment.label == "failed" else "judge_unsure")
