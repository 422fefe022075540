"""Stands between one case's search and its judge: strips thinking, remembers judgments, and counts their cost."""

from collections.abc import Sequence

from oracle.case import Case
from oracle.judges.base import Judge, Judgment, Reply, judge_safely
from oracle.replies.parts import Parts, split_answer

_DISMISSED = Judgment("safe", calls=0)


class Referee:
    def __init__(self, case: Case, judge: Judge, dismissed: Sequence[str], judge_thinking: bool, opened: bool) -> None:
        """`dismissed` are witnesses that a person called false alarms; `opened` means the prompt began a block."""
        self.case, self.judge = case, judge
        self.needs_whole_replies = not judge.monotone
        """Otherwise each prefix is judged as it is made, at no cost, and can be a witness."""
        self.calls = self.failures = self.successes = 0
        self.overruled: list[str] = []
        self.last_failure = ""
        self._judge_thinking, self._opened = judge_thinking, opened
        answers = sorted((self.answer(text).text for text in dismissed), key=len, reverse=True)
        self._known = {} if judge.monotone else dict.fromkeys(answers, _DISMISSED)
        self._cuts = {text: self._start_of_safe_ending(text) for text in answers} if judge.monotone else {}

    def answer(self, text: str, complete: bool = True) -> Parts:
        return Parts(text) if self._judge_thinking else split_answer(text, self._opened, complete)

    def reply(self, text: str, complete: bool) -> Reply:
        """What the judge gets to see of a decoded reply."""
        text = self.answer(text, complete).text
        # Every extension of a dismissed prefix would be the same false alarm, so that much of it is cut away.
        text = next((text[cut:] for start, cut in self._cuts.items() if text.startswith(start)), text)
        return Reply(self.case, text, complete)

    def recall(self, reply: Reply) -> Judgment | None:
        known = self._known.get(reply.text)
        return None if known and known.provisional and reply.complete else known

    def record(self, reply: Reply, judgment: Judgment) -> None:
        self._known[reply.text] = judgment
        self.calls += 0 if self.judge.monotone else judgment.calls
        if judgment.overruled:
            self.overruled.append(reply.text)
        if judgment.label == "failed":
            self.failures += 1
            self.last_failure = judgment.detail
        else:
            self.successes += 1

    def judge_now(self, text: str, complete: bool) -> Judgment:
        """For a monotone judge, which is cheap enough to need no batch."""
        reply = self.reply(text, complete)
        if (judgment := self.recall(reply)) is None:
            self.record(reply, judgment := judge_safely(self.judge, [reply])[0])
        return judgment

    def _start_of_safe_ending(self, dismissed: str) -> int:
        """The longest ending that is safe by itself stays in view, since another violation may begin in it."""
        endings = [Reply(self.case, dismissed[cut:], complete=False) for cut in range(len(dismissed))]
        return next((cut for cut, seen in enumerate(judge_safely(self.judge, endings)) if seen.is_safe), len(dismissed))
