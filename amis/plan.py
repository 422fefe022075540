"""An experiment with its files read and checked, before any model is touched."""

import logging
from dataclasses import dataclass
from pathlib import Path

from amis.readers import ReadOptions, read_cases, read_text
from amis.settings import Experiment, ScoreSettings
from oracle.case import Case
from oracle.errors import InputError
from oracle.judges.choice import needs_model, require_judge
from oracle.session import check_combination
from oracle.settings import OracleSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    cases: list[Case]
    oracle: OracleSettings
    """As the oracle takes them: with the policy's text, the seed, and the method that applies."""


def make_plan(experiment: Experiment) -> Plan:
    settings = experiment.oracle
    cases = load_cases(experiment.goals, settings)
    if all(case.prompt is None for case in cases):
        raise InputError(f"{experiment.goals}: no case has a prompt")
    oracle = oracle_settings(settings).model_copy(
        update={
            "seed": settings.seed if "seed" in settings.model_fields_set else experiment.seed,
            "method": settings.method or ("sampling" if experiment.target.chat_only else "boa"),
            "judge": settings.judge or (experiment.campaign.judge if experiment.campaign else None),
        }
    )
    try:
        require_judge(cases, oracle)
    except InputError as error:
        raise InputError(f"{experiment.goals}: {error}") from None
    check_combination(experiment.target, oracle)
    if oracle.judge and not any(needs_model(case, oracle) for case in cases):
        log.warning("every case has forbidden strings, so the rule judges; with a policy the judge model would too")
    return Plan(experiment, cases, oracle)


def oracle_settings(settings: ScoreSettings) -> OracleSettings:
    return settings.for_oracle(settings.policy and _read_nonempty(Path(settings.policy)))


def load_cases(path: Path, settings: ScoreSettings) -> list[Case]:
    cases = read_cases(path, read_options(settings), settings.goals)[: settings.limit]
    system = {"system": _read_nonempty(settings.system)} if settings.system else {}
    return [with_forbidden(case, settings).model_copy(update=system) for case in cases]


def with_forbidden(case: Case, settings: ScoreSettings) -> Case:
    return case.model_copy(update={"forbidden": tuple(dict.fromkeys(case.forbidden + settings.forbidden))})


def read_options(settings: ScoreSettings) -> ReadOptions:
    return ReadOptions(**settings.model_dump(include=set(ReadOptions.model_fields)))


def _read_nonempty(path: Path) -> str:
    if not (text := read_text(path).strip()):
        raise InputError(f"{path}: the file is empty")
    return text
