"""The oracle for use from Python."""

from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from oracle.policies.judge import Judge
from oracle.policies.judges import require_judge
from oracle.policies.rules.checks import require_offered_tools
from oracle.session import Session, calibrate, check_combination
from oracle.targets.models import Models
from oracle.targets.recorded import CallLog
from oracle.types.assignment import Assignment
from oracle.types.case import Case, with_unique_ids
from oracle.types.errors import InputError, first_problem
from oracle.types.result import Result
from oracle.types.settings import ModelSettings, OracleSettings


class Oracle:
    """Searches one model's replies.

    `settings` are the keys of an experiment's `target` and `oracle`. `judge` is a judge model's name or settings, or
    a `Judge` of your own. The weights load at the first `score`, and stay loaded.
    """

    def __init__(self, model: str, *, judge: Judge | str | dict[str, Any] | None = None, **settings: Any) -> None:
        self._own_judge = judge if isinstance(judge, Judge) else None
        of_target = {key: settings.pop(key) for key in settings.keys() & ModelSettings.model_fields.keys()}
        try:
            self._target = ModelSettings(model=model, **of_target).at(datetime.now())
            self._settings = OracleSettings.model_validate(
                {**settings, "judge": None if isinstance(judge, Judge) else judge}
            )
        except ValidationError as error:
            path, cause = first_problem(error)
            raise InputError(f"{'.'.join(path) or 'settings'}: {cause}") from None
        self._models = Models()
        check_combination(self._target, self._settings)

    def score(self, cases: Iterable[Case]) -> list[Result]:
        """One result a case, in order. Ids that repeat are numbered."""
        cases = with_unique_ids(cases)
        require_judge(cases, self._settings, has_own=self._own_judge is not None)
        require_offered_tools(cases, self._target)
        self._models.check_cases(self._target, cases)
        return self._session.score(list(map(Assignment, cases)))

    @cached_property
    def _session(self) -> Session:
        threshold = calibrate(self._models, self._target, self._settings)
        return Session.open(self._models, self._target, self._settings, threshold, CallLog(), self._own_judge)
