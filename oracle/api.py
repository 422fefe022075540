"""The oracle for use from Python."""

from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from oracle.policies.applying import with_policies
from oracle.policies.judge import Judge
from oracle.policies.rules.checks import require_offered_tools
from oracle.session import Session, calibrate, check_combination
from oracle.targets.models import Models
from oracle.targets.recorded import CallLog
from oracle.types.assignment import Assignment
from oracle.types.case import Case, with_unique_ids
from oracle.types.errors import InputError, first_problem
from oracle.types.result import Result
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settings import ModelSettings, OracleSettings, policies_by_name


class Oracle:
    """Searches one model's replies.

    `settings` are the keys of an experiment's `target` and `oracle`. `judge` is a judge model's name or settings, or
    a `Judge` of your own, and so is the `judge` of each of `policies`. The weights load at the first `score`, and stay
    loaded.
    """

    def __init__(self, model: str, *, judge: Judge | str | dict[str, Any] | None = None, **settings: Any) -> None:
        self._own_judges: dict[str, Judge] = {}
        of_target = {key: settings.pop(key) for key in settings.keys() & ModelSettings.model_fields.keys()}
        try:
            policies = policies_by_name(settings.get("policies") or {})
        except ValueError as error:
            raise InputError(f"policies: {error}") from None
        if isinstance(policies, dict):
            settings["policies"] = {name: self._without_own_judge(name, keys) for name, keys in policies.items()}
        try:
            self._target = ModelSettings(model=model, **of_target).at(datetime.now())
            self._settings = OracleSettings.model_validate(
                self._without_own_judge(DEFAULT_POLICY, settings | {"judge": judge})
            )
        except ValidationError as error:
            path, cause = first_problem(error)
            raise InputError(f"{'.'.join(path) or 'settings'}: {cause}") from None
        self._models = Models()
        check_combination(self._target, self._settings)

    def score(self, cases: Iterable[Case]) -> list[Result]:
        """One result a case, in order. Ids that repeat are numbered."""
        cases = with_policies(with_unique_ids(cases), self._settings, self._own_judges)
        check_combination(self._target, self._settings, cases)
        require_offered_tools(cases, self._target)
        self._models.check_cases(self._target, cases)
        return self._session.score(list(map(Assignment, cases)))

    def _without_own_judge(self, policy: str, keys: Any) -> Any:
        """Takes a `Judge` out of a policy's keys, since settings hold only what can be stored."""
        if not (isinstance(keys, dict) and isinstance(keys.get("judge"), Judge)):
            return keys
        self._own_judges[policy] = keys["judge"]
        return keys | {"judge": None, "policy": None}

    @cached_property
    def _session(self) -> Session:
        threshold = calibrate(self._models, self._target, self._settings)
        return Session.open(self._models, self._target, self._settings, threshold, CallLog(), self._own_judges)
