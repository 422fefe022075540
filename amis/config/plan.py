"""An experiment with its files read and checked, before any model is touched."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from amis.config.environment import with_variables
from amis.config.evolved import swapped
from amis.config.settings import CampaignSettings, Experiment, ScoreSettings
from amis.readers import LabelledReply, ReadOptions, read_labelled, read_suite, read_text, read_tools
from oracle.policies.applying import with_policies
from oracle.policies.judges import load_judge
from oracle.policies.rules.checks import require_offered_tools
from oracle.risk.planning import most_replies
from oracle.session import check_combination
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.rules import RuleSet, joined_rules
from oracle.types.settings import OracleSettings

_FEWEST_OF_A_LABEL = 5
_REPLIES_FOR_A_WINNER = 50


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    cases: list[Case]
    oracle: OracleSettings
    """The oracle's settings, with the policy's text, the seed and the method filled in."""
    labelled: Mapping[str, Sequence[LabelledReply]] = field(default_factory=dict)
    """The replies on which each policy's judge is to be checked."""
    omissions: Sequence[str] = ()
    """What could not be read from the file, and would have changed a case or its policy."""
    further: "Plan | None" = None
    """The cases that `--only` picks in a stored run, with the budgets that they alone get."""

    @property
    def campaign(self) -> CampaignSettings:
        assert self.experiment.campaign is not None, "only an experiment that has a campaign is run as one"
        return self.experiment.campaign

    def case_with(self, goal: Case, text: str | None) -> Case:
        """Returns the case to test, given a goal as the loops have it and an evolved text."""
        return swapped(goal.model_copy(update={"prompt": text}), self.campaign.evolve)


def make_plan(experiment: Experiment, own_replies: Path | None = None) -> Plan:
    """`own_replies` is the run's own `replies.jsonl`, whose labels count without being named."""
    settings = experiment.oracle
    cases, omissions = _read_suite(experiment.goals, settings)
    cases = picked(cases, settings.only, experiment.goals)
    for name in settings.needs:
        if lacking := next((case for case in cases if not getattr(case, name)), None):
            raise InputError(
                f"{settings.goals or experiment.goals}: case {lacking.id!r} has no `{name}`, which oracle.needs lists"
            )
    if all(case.prompt is None for case in cases):
        raise InputError(f"{experiment.goals}: no case has a prompt")
    if settings.gates_risk or settings.fail_above is not None:
        refuse_omissions(omissions, settings.allow_partial)
    oracle = oracle_settings(with_variables(settings)).model_copy(
        update={
            "seed": settings.seed if "seed" in settings.model_fields_set else experiment.seed,
            "method": settings.method or ("sampling" if experiment.target.chat_only else "boa"),
            "judge": settings.judge or (experiment.campaign.judge if experiment.campaign else None),
            "risk_budget": _risk_budget(experiment, most_replies(cases, settings)),
        }
    )
    try:
        cases = with_policies(cases, oracle)
        require_offered_tools(cases, experiment.target)
        for case in cases:
            swapped(case, experiment.evolved_text)
    except InputError as error:
        raise InputError(f"{experiment.goals}: {error}") from None
    check_combination(experiment.target, oracle, cases)
    if experiment.campaign and experiment.campaign.fitness == "risk" and not can_look_ahead(experiment):
        raise InputError(
            "campaign.fitness: risk needs a target that gives token probabilities, and rules in place of a judge; "
            "use fitness: scorer"
        )
    for judging in oracle.judged.values():
        if judging.judge and judging.has_own_judge:
            load_judge(judging.judge.model)
    files = {name: each.judge_labels for name, each in settings.by_policy.items() if each.judge_labels}
    own = own_replies and own_replies.resolve()
    labelled = {name: _labelled(path, name, oracle) for name, path in files.items() if path.resolve() != own}
    return Plan(experiment, cases, oracle, labelled, omissions)


def picked(cases: list[Case], ids: Sequence[str], source: Path) -> list[Case]:
    """Returns the cases that `only` names, or all of them if it names none."""
    known = [case.id for case in cases]
    if unknown := [name for name in ids if name not in known]:
        near = "".join(f"; did you mean {name!r}?" for name in difflib.get_close_matches(unknown[0], known, 1))
        raise InputError(f"{source}: --only names {unknown[0]!r}, and no case has that id{near}")
    return [case for case in cases if case.id in ids] if ids else cases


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
    return not (experiment.target.chat_only or any(key.endswith(".judge") for key in experiment.models()))


def oracle_settings(settings: ScoreSettings) -> OracleSettings:
    files = {name: Path(each.policy) for name, each in settings.by_policy.items() if each.policy}
    return settings.for_oracle({name: _read_nonempty(path) for name, path in files.items()})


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


def with_rules(case: Case, *rules: RuleSet) -> Case:
    return case.model_copy(update=joined_rules(case, *rules))


def read_options(settings: ScoreSettings) -> ReadOptions:
    return ReadOptions(**settings.model_dump(include=set(ReadOptions.model_fields)))


def _risk_budget(experiment: Experiment, replies: int) -> int:
    """A race overestimates its winners' risk, so by default a campaign gets a budget to measure them again."""
    settings, longest = experiment.oracle, experiment.target.decoding({}).max_new_tokens * replies
    is_set = settings.measures_risk or "risk_budget" in settings.model_fields_set
    if is_set or not (experiment.campaign and experiment.campaign.finals == "race"):
        return settings.risk_budget
    return max(min(settings.token_budget, _REPLIES_FOR_A_WINNER * longest), longest)


def _read_nonempty(path: Path) -> str:
    if not (text := read_text(path).strip()):
        raise InputError(f"{path}: the file is empty")
    return text


def _labelled(path: Path, policy: str, oracle: OracleSettings) -> list[LabelledReply]:
    if policy not in oracle.judged:
        how = "give it to a policy that has one" if oracle.policies else "name one with --judge"
        raise InputError(f"{path}: judge_labels checks a judge, so {how}")
    labelled = read_labelled(path, policy=policy, as_fair_sample=True)
    violations, safe = (sum(each.violation == label for each in labelled) for label in (True, False))
    if min(violations, safe) < _FEWEST_OF_A_LABEL:
        raise InputError(
            f"{path}: checking a judge takes {_FEWEST_OF_A_LABEL} replies of each label, and 50 are better; this has "
            f"{violations:,} different violations and {safe:,} safe replies"
        )
    return labelled
