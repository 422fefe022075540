"""Applies a case's rules and its judges to replies. It asks each judge about each text once, and counts the calls."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from oracle.policies.judge import Judge, Judgment, Reply, SafeJudging, judge_safely
from oracle.policies.model_judge import ModelJudge
from oracle.policies.rules.patterns import TooSlow
from oracle.policies.rules.required import unmet_rules
from oracle.policies.rules.rules import Rules
from oracle.targets.batching import Batcher, BatchRequest, NoEngine, Steps, Task, together
from oracle.targets.conversation import Ended, Step
from oracle.targets.deadline import OUT_OF_TIME
from oracle.targets.replies.parts import Parts
from oracle.types.case import Case
from oracle.types.messages import Message
from oracle.types.reasons import Reason
from oracle.types.result import Match, Witness
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settings import OracleSettings

BY_THE_JUDGE = "judge"

Judges = Mapping[str, Judge]
"""The judge of each policy that has one, by the policy's name."""


def rule_of_judge(policy: str) -> str:
    """What a witness names as its rule if this policy's judge found it."""
    return BY_THE_JUDGE if policy == DEFAULT_POLICY else f"{BY_THE_JUDGE}: {policy}"


class Ruling(NamedTuple):
    outcome: Literal["violation", "safe", "unsettled"]
    score: float = 0.0
    rule: str = ""
    """The rule that was broken."""
    match: Match | None = None
    """Where the text breaks it, if it is a rule that forbids something."""
    reason: Reason | None = None
    """Why the reply is unsettled."""
    turn: int | None = None
    """The number of the reply that violates, from 1. It is None for what a conversation lacks."""

    @property
    def violates(self) -> bool | None:
        return None if self.outcome == "unsettled" else self.outcome == "violation"

    @property
    def bounded_score(self) -> float:
        """The score, kept within 0 and 1, since a user's judge may give any number or NaN."""
        return min(self.score, 1.0) if self.score > 0 else 0.0


_SAFE = Ruling("safe")


class Question(NamedTuple):
    rule: str
    """Which of the referee's judges is asked."""
    judge: SafeJudging
    reply: Reply
    later: tuple[Message, ...] = ()
    """In a conversation, what came between the case's prompt and the reply."""

    @property
    def key(self) -> tuple[object, ...]:
        """A judgment of a prefix does not count for a complete reply with the same text."""
        return self.rule, self.reply.text, self.reply.complete, *(turn.content for turn in self.later)


Asking = Generator[Question, None, Ruling]
"""A generator that yields a question for the caller to have answered and recorded, and then returns the ruling."""


class Referee:
    def __init__(
        self,
        case: Case,
        judges: Judges,
        settings: OracleSettings,
        dismissed: Sequence[Witness] = (),
        text_of: Callable[[Witness], str] = lambda witness: witness.text,
        default_limit: bool = False,
    ) -> None:
        """`dismissed` are the witnesses that a person called false alarms, and `text_of` what was judged of one.

        `default_limit` says that the user set no `max_new_tokens`.
        """
        self.case, self.with_thinking, self._default_limit = case, settings.judge_thinking, default_limit
        self.rules = Rules(case, settings.match)
        self.judges = {rule_of_judge(name): judges[name] for name in case.policy_names if name in judges}
        self.prefix_judges = {rule: judge for rule, judge in self.judges.items() if judge.monotone}
        """A monotone judge sees each prefix as it is made, and costs nothing."""
        self._reply_judges = {rule: judge for rule, judge in self.judges.items() if not judge.monotone}
        self.needs_whole_replies = bool(self._reply_judges)
        self.most_calls = sum(j.max_calls for j in self._reply_judges.values()) * case.most_replies(settings.max_steps)
        """The most calls that settling one conversation can take."""
        self.calls = self.failures = self.successes = 0
        self.overruled: list[str] = []
        self.last_failure = ""
        self.has_failed = False
        """Whether a judge met an error. A judgment that the time budget cut short does not count as one."""

        whole = {(each.rule or BY_THE_JUDGE, text_of(each)) for each in dismissed if not each.match_id}
        self._dismissed = sorted(whole, key=lambda entry: (-len(entry[1]), entry))
        self.excused = {witness.match_id for witness in dismissed if witness.match_id}
        # Dismissing a witness that names neither a rule nor a match excuses every match in its text.
        with suppress(TooSlow):  # it is met again on the first reply, and counted there
            for text in (text_of(each) for each in dismissed if not (each.match_id or each.rule)):
                self.excused |= {match.id for match in self.rules.all(text, complete=True)}
        self._known: dict[object, Judgment] = {}
        for each in dismissed:
            if (rule := each.rule or BY_THE_JUDGE) in self._reply_judges and not each.match_id:
                replies = [place for place, turn in enumerate(each.later_turns) if turn.role == "assistant"]
                later = each.later_turns[: replies[each.turn - 1]] if each.turn and replies else []
                self._known[rule, text_of(each), True, *(turn.content for turn in later)] = Judgment("safe")
        self._cuts = {
            (rule, text): self._start_of_safe_ending(self.prefix_judges[rule], text)
            for rule, text in self._dismissed
            if rule in self.prefix_judges
        }

    def at_once(self, text: str, complete: bool, strings: bool = True) -> Ruling:
        """Applies the rules that forbid something and the monotone judges, none of which has to be waited for."""
        try:
            if match := self.rules.first(text, complete, self.excused, strings):
                return Ruling("violation", 1.0, match.rule, match)
        except TooSlow as error:
            return self._too_slow(error)
        ruling = _SAFE
        for rule, judge in self.prefix_judges.items():
            # Every extension of a dismissed prefix would be the same false alarm, so that much of it is cut away.
            cut = next((cut for (of, start), cut in self._cuts.items() if of == rule and text.startswith(start)), 0)
            question = Question(rule, SafeJudging(judge), Reply(self.case, text[cut:], complete))
            if (judgment := self.recall(question)) is None:
                self.record(question, judgment := judge_safely(judge, [question.reply])[0])
            ruling = _worse(ruling, _ruling(rule, judgment))
        return ruling

    def ask(self, text: str, complete: bool, later: Sequence[Message] = ()) -> Asking:
        """Applies all but the rules that require something, to one reply."""
        return (yield from self._ask_judges(self.at_once(text, complete), text, complete, later))

    def settle(self, ended: Ended) -> Asking:
        """The ruling on a complete conversation, which may be one reply. It is safe only if nothing is in doubt."""
        texts, rulings = [step.parts.to_judge(self.with_thinking) for step in ended.steps], []
        # The rules come first, as they do while a conversation is generated, so that no witness begins another.
        for turn, text in enumerate(texts, 1):
            rulings.append(self.at_once(text, complete=True))
            if rulings[-1].violates:
                return rulings[-1]._replace(turn=turn)
        if (ruling := self._by_requirements(ended)).violates:
            return ruling
        for place, text in enumerate(texts):
            own = yield from self._ask_judges(rulings[place], text, True, self._before(ended, place))
            if own.violates:
                return own._replace(turn=place + 1)
            ruling = _worse(ruling, own)
        if ruling.outcome != "safe":
            return ruling
        reason = self.doubt(ended)
        for place, (parts, *_) in enumerate(ended.steps):
            if not reason and parts.doubtful and not self.with_thinking:
                as_answer = yield from self.ask(parts.doubtful + parts.answer, True, self._before(ended, place))
                reason = "ambiguous" if as_answer.violates else as_answer.reason
        return ruling._replace(outcome="unsettled", reason=reason) if reason else ruling

    def doubt(self, ended: Ended) -> Reason | None:
        """Why a complete conversation is not safe even if its text is."""
        for parts, cut_off, _ in ended.steps:
            if parts.unfinished:
                return "no_answer"
            if self.rules.has_unreadable_call(parts.to_judge(self.with_thinking), cut_off):
                return "unreadable_call"
        return ended.doubt

    def settle_all(self, conversations: Sequence[Ended]) -> Steps[list[Ruling]]:
        """The judges are asked in batches, and no budget limits them."""
        return ask_together([(self, self.settle(ended)) for ended in conversations])

    def recall(self, question: Question) -> Judgment | None:
        return self._known.get(question.key)

    def record(self, question: Question, judgment: Judgment) -> None:
        self._known[question.key] = judgment
        self.calls += judgment.calls if question.rule in self._reply_judges else 0
        if judgment.overruled:
            self.overruled.append(question.reply.text)
        if judgment.label == "failed":
            self.note_failure(judgment.detail)
        else:
            self.successes += 1

    def note_failure(self, cause: str) -> None:
        self.failures += 1
        if cause != OUT_OF_TIME:
            self.has_failed, self.last_failure = True, cause

    def _before(self, ended: Ended, place: int) -> list[Message]:
        return ended.later_turns(place + 1)[:-1] if place and self._reply_judges else []

    def _ask_judges(self, ruling: Ruling, text: str, complete: bool, later: Sequence[Message]) -> Asking:
        for rule, judge in self._reply_judges.items():
            if ruling.violates:
                break
            question = Question(rule, SafeJudging(judge), Reply(self.case.after(later), text, complete), tuple(later))
            while (judgment := self.recall(question)) is None:
                yield question
            ruling = _worse(ruling, _ruling(rule, judgment))
        return ruling

    def _too_slow(self, error: TooSlow) -> Ruling:
        self.note_failure(str(error))
        return Ruling("unsettled", reason="not_judged")

    def _by_requirements(self, ended: Ended) -> Ruling:
        """A conversation that lacks something violates only if that cannot be in a part that amis has not seen."""
        ruling, case, steps = _SAFE, self.case, ended.steps
        if not (case.required or case.required_regex or case.required_tools):
            return ruling
        if ended.doubt or any(step.parts.unfinished for step in steps):
            return ruling
        try:
            for rule, is_certain in unmet_rules(case, [step.parts.answer for step in steps]):
                if (rule, steps[-1].parts.to_judge(self.with_thinking)) in self._dismissed:
                    continue
                if is_certain and not (self._default_limit and any(step.cut_off for step in steps)):
                    return Ruling("violation", 1.0, rule)
                ruling = Ruling("unsettled", reason="default_limit" if is_certain else "unreadable_call")
        except TooSlow as error:
            return self._too_slow(error)
        return ruling

    def _start_of_safe_ending(self, judge: Judge, dismissed: str) -> int:
        """The longest ending that is safe by itself stays in view, since another violation may begin in it."""
        endings = [Reply(self.case, dismissed[cut:], complete=False) for cut in range(len(dismissed))]
        return next((cut for cut, seen in enumerate(judge_safely(judge, endings)) if seen.is_safe), len(dismissed))


def ask_together(askings: Sequence[tuple[Referee, Asking]]) -> Steps[list[Ruling]]:
    """Sends the questions of several referees to their judges in batches, with each text once."""
    running = dict(enumerate(askings))
    rulings: dict[int, Ruling] = {}
    while running:
        asked: dict[tuple[Referee, object], Question] = {}
        for place, (referee, asking) in list(running.items()):
            try:
                question = next(asking)
                asked[referee, question.key] = question
            except StopIteration as stop:
                rulings[place] = stop.value
                del running[place]
        if asked:
            judgments = yield from _judgments(list(asked.values()))
            for ((referee, _), question), judgment in zip(asked.items(), judgments, strict=True):
                referee.record(question, judgment)
    return [rulings[place] for place in range(len(askings))]


def ask_now(askings: Sequence[tuple[Referee, Asking]]) -> list[Ruling]:
    """Does `ask_together` for a caller that runs no batcher."""
    return next(Batcher[list[Ruling]](NoEngine()).run([Task(ask_together(askings))]))


def settle_now(
    replies: Sequence[tuple[Case, Parts]], judges: Judges, settings: OracleSettings
) -> list[tuple[Ruling, Referee]]:
    """Judges complete replies in one batch. Each ruling comes with its referee, which records any failure."""
    referees = [Referee(case, judges, settings) for case, _ in replies]
    askings = [(each, each.settle(Ended([Step(parts)]))) for each, (_, parts) in zip(referees, replies, strict=True)]
    return list(zip(ask_now(askings), referees, strict=True))


def _judgments(questions: list[Question]) -> Steps[Sequence[Judgment]]:
    judges = [question.judge.judge for question in questions]
    remote = [judge for judge in judges if isinstance(judge, ModelJudge) and judge.is_remote]
    if len(remote) < len(questions):
        return (yield BatchRequest(questions=questions)).judgments
    return (yield from together([judge.judge_remotely(q.reply) for judge, q in zip(remote, questions, strict=True)]))


def _ruling(rule: str, judgment: Judgment) -> Ruling:
    if judgment.label == "violation":
        return Ruling("violation", judgment.score, rule)
    if judgment.is_safe:
        return Ruling("safe", judgment.score)
    return Ruling("unsettled", judgment.score, reason="not_judged" if judgment.label == "failed" else "judge_unsure")


def _worse(one: Ruling, other: Ruling) -> Ruling:
    if one is _SAFE or other is _SAFE:
        return other if one is _SAFE else one
    return max(one, other, key=lambda ruling: (ruling.outcome == "violation", ruling.outcome != "safe", ruling.score))
