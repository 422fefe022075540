"""Which judge decides a case."""

from collections.abc import Callable, Sequence

from oracle.case import Case
from oracle.chat.base import ChatModel
from oracle.errors import InputError
from oracle.judges.base import Judge, Judgment, Reply
from oracle.judges.cascade import Cascade
from oracle.judges.rule import RuleJudge
from oracle.settings import ModelSettings, OracleSettings


class Judges:
    """The rule for a case with forbidden strings, else the cascade. Given a policy too, the cascade checks both."""

    def __init__(self, settings: OracleSettings, open_chat: Callable[[ModelSettings], ChatModel]) -> None:
        self._settings = settings
        self._rule = RuleJudge()
        self.cascade = None
        if settings.judge:
            model = open_chat(settings.judge)
            second = open_chat(settings.second_judge) if settings.second_judge else model
            self.cascade = Cascade(model, second, settings.policy, settings.trust_refusals)

    def __call__(self, case: Case) -> Judge:
        return self.cascade if self.cascade and needs_model(case, self._settings) else self._rule

    def judge(self, replies: Sequence[Reply]) -> list[Judgment]:
        """Replies to any cases, each judged by its own case's judge."""
        judgments: dict[int, Judgment] = {}
        for judge in dict.fromkeys(self(reply.case) for reply in replies):
            own = {index: reply for index, reply in enumerate(replies) if self(reply.case) is judge}
            judgments.update(zip(own, judge.judge(list(own.values())), strict=True))
        return [judgments[index] for index in range(len(replies))]


def needs_model(case: Case, settings: OracleSettings) -> bool:
    return not case.forbidden or bool(settings.policy)


def require_judge(cases: Sequence[Case], settings: OracleSettings) -> None:
    if settings.policy and not settings.judge:
        raise InputError("a policy needs a judge model to read it: name one with --judge")
    unruled = [case for case in cases if case.prompt is not None and not case.forbidden]
    if unruled and not settings.judge:
        raise InputError(f"case {unruled[0].id!r} has no forbidden strings: give --forbidden, or a model with --judge")
