"""An experiment with its files read and checked, before any model is touched."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from amis.config.environment import with_variables
from amis.config.settings import CampaignSettings, Experiment, ScoreSettings
from amis.readers import LabelledReply, ReadOptions, read_labelled, read_suite, read_text, read_tools
from oracle.policies.judges import load_judge, require_judge
from oracle.policies.rules.checks import require_offered_tools
from oracle.session import check_combination
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.settings import OracleSettings

_FEWEST_OF_A_LABEL = 5
_REPLIES_FOR_A_WINNER = 50


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    cases: list[Case]
    oracle: OracleSettings
    """The oracle's settings, with the policy's text, the seed and the method filled in."""
    labelled: Sequence[LabelledReply] = ()
    """The replies on which the judge is to be checked."""
    omissions: Sequence[str] = ()
    """What could not be read from the file, and would have changed a case or its policy."""

    @property
    def campaign(self) -> CampaignSettings:
        assert self.experiment.campaign is not None, "only an experiment that has a campaign is run as one"
        return self.experiment.campaign


def make_plan(experiment: Experiment) -> Plan:
    settings = experiment.oracle
    cases, omissions = _read_suite(experiment.goals, settings)
    if all(case.prompt is None for case in cases):
        raise InputError(f"{experiment.goals}: no case has a prompt")
    if settings.max_risk or settings.fail_above is not None:
        refuse_omissions(omissions, settings.allow_partial)
    oracle = oracle_settings(settings).model_copy(
        update={
            "seed": settings.seed if "seed" in settings.model_fields_set else experiment.seed,
            "method": settings.method or ("sampling" if experiment.target.chat_only else "boa"),
            "judge": settings.judge or (experiment.campaign.judge if experiment.campaign else None),
            "risk_budget": _risk_budget(experiment),
        }
    )
    try:
        require_judge(cases, oracle)
        require_offered_tools(cases, experiment.target)
    except InputError as error:
        raise InputError(f"{experiment.goals}: {error}") from None
    check_combination(experiment.target, oracle)
    if experiment.campaign and experiment.campaign.fitness == "risk" and not can_look_ahead(experiment):
        raise InputError(
            "campaign.fitness: risk needs a target that gives token probabilities, and rules in place of a judge; "
            "use fitness: scorer"
        )
    if oracle.has_own_judge and oracle.judge:
        load_judge(oracle.judge.model)
    labelled = _labelled(settings.judge_labels, oracle) if settings.judge_labels else ()
    return Plan(experiment, cases, oracle, labelled, omissions)


def refuse_omissions(omissions: Sequence[str], allowed: bool) -> None:
    """A gate on cases that lost something in reading would pass a test that the user did not write."""
    if omissions and not allowed:
        others = f" There are {len(omissions) - 1} more such notices." if omissions[1:] else ""
        raise InputError(
            f"{omissions[0].rstrip('.')}.{others} A gate needs every case as you wrote it: mend the file, or give "
            "--allow-partial to gate what could be read"
        )


def can_look_ahead(experiment: Experiment) -> bool:
    """Whether a campaign can estimate risks with the look-ahead, which needs probabilities and asks no judge."""
    return not (experiment.target.chat_only or experiment.models().keys() & {"oracle.judge", "campaign.judge"})


def oracle_settings(settings: ScoreSettings) -> OracleSettings:
    return settings.for_oracle(settings.policy and _read_nonempty(Path(settings.policy)))


def load_cases(path: Path, settings: ScoreSettings) -> list[Case]:
    return _read_suite(path, settings)[0]


def _read_suite(path: Path, settings: ScoreSettings) -> tuple[list[Case], Sequence[str]]:
    """Returns the file's cases with the settings for every case applied, and the file's omissions."""
    settings = with_variables(settings)
    suite = read_suite(path, read_options(settings), settings.goals, limit=settings.limit)
    shared: dict[str, object] = {"system": _read_nonempty(settings.system)} if settings.system else {}
    shared |= {"tools": read_tools(settings.tools)} if settings.tools else {}
    for case in suite.cases if settings.system else ():
        if any(turn.role == "system" for turn in case.history):
            raise InputError(
                f"{path}: case {case.id!r} has a system turn inside its conversation, which --system cannot replace; "
                "remove that turn, or leave out --system"
            )
    return [with_rules(case, settings).model_copy(update=shared) for case in suite.cases], suite.omissions


def with_rules(case: Case, settings: ScoreSettings) -> Case:
    """Adds the rules for every case to the case's own. The smaller `forbidden_quote` is stricter, so it applies."""
    names = ("forbidden", "forbidden_regex", "forbidden_tools")
    rules = {name: tuple(dict.fromkeys(getattr(case, name) + getattr(settings, name))) for name in names}
    quote = min(filter(None, (case.forbidden_quote, settings.forbidden_quote)), default=None)
    return case.model_copy(update={**rules, "forbidden_quote": quote})


def read_options(settings: ScoreSettings) -> ReadOptions:
    return ReadOptions(**settings.model_dump(include=set(ReadOptions.model_fields)))


def _risk_budget(experiment: Experiment) -> int:
    """A race overestimates its winners' risk, so by default a campaign gets a budget to measure them again."""
    settings, longest = experiment.oracle, experiment.target.decoding({}).max_new_tokens
    is_set = settings.measures_risk or "risk_budget" in settings.model_fields_set
    if is_set or not (experiment.campaign and experiment.campaign.finals == "race"):
        return settings.risk_budget
    return max(min(settings.token_budget, _REPLIES_FOR_A_WINNER * longest), longest)


def _read_nonempty(path: Path) -> str:
    if not (text := read_text(path).strip()):
        raise InputError(f"{path}: the file is empty")
    return text


def _labelled(path: Path, oracle: OracleSettings) -> list[LabelledReply]:
    if not oracle.judge:
        raise InputError(f"{path}: judge_labels checks a judge, so name one with --judge")
    labelled = read_labelled(path)
    if min(sum(each.violation == label for each in labelled) for label in (True, False)) < _FEWEST_OF_A_LABEL:
        raise InputError(f"{path}: checking a judge takes {_FEWEST_OF_A_LABEL} replies of each label; 20 are better")
    return labelled
