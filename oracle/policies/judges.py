"""Chooses the judge for each case, and refuses cases that neither a rule nor a judge could decide."""

from collections.abc import Callable, Sequence
from functools import cache

from oracle.policies.cascade import Cascade
from oracle.policies.judge import Judge
from oracle.policies.referee import Referee, Ruling, ask_now
from oracle.policies.rules.compiled import quotation_automata
from oracle.targets.base import Target
from oracle.targets.replies.parts import Parts
from oracle.targets.user_code import load_object, source_fingerprint
from oracle.types.case import Case
from oracle.types.errors import InputError, one_line
from oracle.types.settings import ModelSettings, OracleSettings


class Judges:
    """A case's rules always apply. If the run has a judge, that is asked about every case too."""

    def __init__(
        self,
        settings: OracleSettings,
        open_model: Callable[[ModelSettings], Target],
        own: Judge | None = None,
        cutoff: float | None = None,
    ) -> None:
        """The user's `own` judge sees every case. `cutoff` replaces the judge model's default cut-off."""
        self._settings = settings
        self.own = own or (load_judge(settings.judge.model) if settings.has_own_judge and settings.judge else None)
        self.cascade = None
        if settings.judge and not self.own:
            model = open_model(settings.judge)
            second = open_model(settings.second_judge) if settings.second_judge else model
            self.cascade = Cascade(model, second, settings.policy, settings.trust_refusals, cutoff)

    def __call__(self, case: Case) -> Judge | None:
        return self.cascade if self.own is None else self.own

    def settle(self, replies: Sequence[tuple[Case, Parts]]) -> list[tuple[Ruling, Referee]]:
        """Judges complete replies in one batch. Each ruling comes with its referee, which records any failure."""
        referees = [Referee(case, self(case), self._settings) for case, _ in replies]
        questions = [
            (each, each.settle(parts, cut_off=False)) for each, (_, parts) in zip(referees, replies, strict=True)
        ]
        return list(zip(ask_now(questions), referees, strict=True))


def load_judge(reference: str) -> Judge:
    return _made_once(reference, source_fingerprint(reference))


@cache
def _made_once(reference: str, fingerprint: str) -> Judge:
    """Cached, because a user's judge may load a model."""
    found = load_object(reference)
    if isinstance(found, type) and issubclass(found, Judge):
        try:
            found = found()
        except Exception as error:
            raise InputError(f"{reference}: making the judge failed with {one_line(error)}") from None
    if not isinstance(found, Judge):
        raise InputError(f"{reference}: should be a subclass of oracle.Judge, or an instance of one")
    return found


def require_judge(cases: Sequence[Case], settings: OracleSettings, has_own: bool = False) -> None:
    """Raises InputError for a case that has no judge and no rule, or a rule that no reply could break."""
    if settings.policy and not (settings.judge or has_own):
        raise InputError("a policy needs a judge model to read it: name one with --judge")
    cases = [case for case in cases if case.prompt is not None]
    if not (settings.judge or has_own) and (unruled := [case for case in cases if not case.has_rules]):
        raise InputError(
            f"case {unruled[0].id!r} has no forbidden strings or other rule: give --forbidden, or a model with --judge"
        )
    for case in cases:
        if case.forbidden_quote and not quotation_automata(case):
            raise InputError(
                f"case {case.id!r}: forbidden_quote can never match, as the system prompt has no "
                f"{case.forbidden_quote} words in a row that the user's turns lack"
            )
