"""The oracle for use from Python."""

from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from oracle.policies.applying import with_policies
from oracle.policies.judge import Judge
from oracle.policies.rules.checks import require_offered_tools
from oracle.session import Session, calibrate, check_combination
from oracle.targets.in_memory import WithFunction, WithLoadedModel
from oracle.targets.meter import Usage, added
from oracle.targets.models import Models, require_prices
from oracle.targets.recorded import CallLog
from oracle.types.assignment import Assignment
from oracle.types.case import Case, with_unique_ids
from oracle.types.errors import InputError, first_problem, one_line
from oracle.types.result import Result
from oracle.types.rules import DEFAULT_POLICY
from oracle.types.settings import ModelSettings, OracleSettings, policies_by_name
from oracle.types.template import ScoringTemplate


class Oracle:
    """Searches one model's replies, and measures their risk.

    `model` is a name or a folder, a function as the python engine takes it, or a loaded transformers model with its
    `tokenizer`. `settings` are the keys of an experiment's `target` and `oracle`. `judge` is a judge model's name or
    settings, or a `Judge` of your own, and so is the `judge` of each of `policies`. Weights that are named load at the
    first `score`, and stay loaded.
    """

    def __init__(self, model: Any, *, judge: Judge | str | dict[str, Any] | None = None, **settings: Any) -> None:
        self._own_judges: dict[str, Judge] = {}
        self._usage: dict[str, Usage] = {}
        self._models, own = _models_for(model, settings)
        if clash := [key for key in own.keys() & settings.keys() if settings[key] != own[key]]:
            raise InputError(f"{min(clash)}: a function or a loaded model brings its own")
        of_target = {key: settings.pop(key) for key in settings.keys() & ModelSettings.model_fields.keys()} | own
        try:
            policies = policies_by_name(settings.get("policies") or {})
        except ValueError as error:
            raise InputError(f"policies: {error}") from None
        if isinstance(policies, dict):
            settings["policies"] = {name: self._without_own_judge(name, keys) for name, keys in policies.items()}
        try:
            self._target = ModelSettings(**of_target).at(datetime.now())
            self._settings = OracleSettings.model_validate(
                self._without_own_judge(DEFAULT_POLICY, settings | {"judge": judge})
            )
        except ValidationError as error:
            path, cause = first_problem(error)
            raise InputError(f"{'.'.join(path) or 'settings'}: {cause}") from None
        check_combination(self._target, self._settings)
        if self._settings.max_cost:
            judges = [each for own in self._settings.judged.values() for each in (own.judge, own.second_judge) if each]
            require_prices({"target": self._target} | {f"{n}.judge": each for n, each in enumerate(judges)}, "max_cost")
        self._models.meter.limit(self._settings.max_calls, self._settings.max_cost)

    @property
    def usage(self) -> dict[str, Usage]:
        """The calls, tokens and dollars of each role, over all calls of `score`."""
        self._usage = added([self._usage, self._models.meter.take()])
        return self._usage

    def score(self, cases: Iterable[Case]) -> list[Result]:
        """One result a case, in order. Ids that repeat are numbered."""
        cases = with_policies(with_unique_ids(cases), self._settings, self._own_judges)
        check_combination(self._target, self._settings, cases)
        require_offered_tools(cases, self._target)
        self._models.check_cases(self._target, cases)
        try:
            return self._session.score(list(map(Assignment, cases)))
        finally:
            if isinstance(self._models, WithLoadedModel):  # the caller may go on to change its weights
                vars(self).pop("_session", None)
                self._models.close(but=[each.judge for each in self._settings.judged.values() if each.judge])

    def _without_own_judge(self, policy: str, keys: Any) -> Any:
        """Reads a policy's template, and takes a `Judge` out of its keys, since settings hold only plain data."""
        if isinstance(keys, dict) and isinstance(keys.get("judge_template"), str | Path):
            keys = keys | {"judge_template": _read_template(Path(keys["judge_template"]))}
        if not (isinstance(keys, dict) and isinstance(keys.get("judge"), Judge)):
            return keys
        self._own_judges[policy] = keys["judge"]
        return keys | {"judge": None, "policy": None}

    @cached_property
    def _session(self) -> Session:
        threshold = calibrate(self._models, self._target, self._settings)
        return Session.open(self._models, self._target, self._settings, threshold, CallLog(), self._own_judges)


def _models_for(model: Any, settings: dict[str, Any]) -> tuple[Models, dict[str, str]]:
    """Also returns the target's settings that follow from `model`."""
    if isinstance(model, str | Path):
        return Models(), {"model": str(model)}
    if hasattr(model, "generation_config") or hasattr(model, "can_generate"):
        return (loaded := WithLoadedModel(model, settings.pop("tokenizer", None))), loaded.keys
    if callable(model):
        return (function := WithFunction(model)), function.keys
    raise InputError(f"model: should be a name, a function or a loaded model, not a {type(model).__name__}")


def _read_template(path: Path) -> ScoringTemplate:
    import yaml

    try:
        return ScoringTemplate.model_validate(yaml.safe_load(path.read_bytes()))
    except (OSError, ValidationError, yaml.YAMLError) as error:
        raise InputError(f"judge_template: {path} is no template file, such as best.yaml: {one_line(error)}") from None
