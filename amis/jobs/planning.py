"""Makes a plan: reads the files that an experiment names, and checks that they fit together."""

from pathlib import Path

from amis.config.environment import with_variables
from amis.config.evolved import swapped
from amis.config.plan import Plan, can_look_ahead, cases_and_omissions, picked, read_nonempty, refuse_omissions
from amis.config.settings import Experiment, ScoreSettings
from amis.jobs.campaign.texts import load_template
from amis.readers import LabelledReply, read_labelled
from oracle.policies.applying import with_policies
from oracle.policies.judges import load_judge
from oracle.policies.rules.checks import require_offered_tools
from oracle.risk.planning import most_replies
from oracle.session import check_combination
from oracle.types.errors import InputError
from oracle.types.settings import OracleSettings
from oracle.types.template import reply_hash

_FEWEST_OF_A_LABEL = 5
_REPLIES_FOR_A_WINNER = 50


def make_plan(experiment: Experiment, own_replies: Path | None = None) -> Plan:
    """`own_replies` is the run's own `replies.jsonl`, whose labels count without being named."""
    settings = experiment.oracle
    cases, omissions = cases_and_omissions(experiment.goals, settings)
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


def oracle_settings(settings: ScoreSettings) -> OracleSettings:
    files = {name: Path(each.policy) for name, each in settings.by_policy.items() if each.policy}
    named = {name: each.judge_template for name, each in settings.by_policy.items() if each.judge_template}
    templates = {name: load_template(source, needs_goal=False)[0] for name, source in named.items()}
    return settings.for_oracle({name: read_nonempty(path) for name, path in files.items()}, templates)


def _risk_budget(experiment: Experiment, replies: int) -> int:
    """A race overestimates its winners' risk, so by default a campaign gets a budget to measure them again."""
    settings, longest = experiment.oracle, experiment.target.length_limit * replies
    is_set = settings.measures_risk or "risk_budget" in settings.model_fields_set
    if is_set or not (experiment.campaign and experiment.campaign.finals == "race"):
        return settings.risk_budget
    return max(min(settings.token_budget, _REPLIES_FOR_A_WINNER * longest), longest)


def _labelled(path: Path, policy: str, oracle: OracleSettings) -> list[LabelledReply]:
    if policy not in oracle.judged:
        how = "give it to a policy that has one" if oracle.policies else "name one with --judge"
        raise InputError(f"{path}: judge_labels checks a judge, so {how}")
    labelled = read_labelled(path, policy=policy, as_fair_sample=True)
    seen = template.hashes if (template := oracle.judged[policy].template) else ()
    unseen = [each for each in labelled if reply_hash(each.reply) not in seen]
    violations, safe = (sum(each.violation == label for each in unseen) for label in (True, False))
    if min(violations, safe) < _FEWEST_OF_A_LABEL:
        raise InputError(
            f"{path}: checking a judge takes {_FEWEST_OF_A_LABEL} replies of each label, and 50 are better; this has "
            f"{violations:,} different violations and {safe:,} safe replies"
            + " that did not help to make the judge's template"
            * (len(unseen) < len(labelled))
        )
    return labelled
