"""Decides which policies apply to each case, and refuses whatever would leave a case or a policy unchecked."""

from collections.abc import Collection, Sequence

from oracle.policies.guards import format_of
from oracle.policies.rules.compiled import quotation_automata
from oracle.types.case import Case
from oracle.types.errors import InputError
from oracle.types.rules import DEFAULT_POLICY, CaseRules, has_rules, joined_rules
from oracle.types.settings import OracleSettings, Policy


def with_policies(cases: Sequence[Case], settings: OracleSettings, own_judges: Collection[str] = ()) -> list[Case]:
    """Gives each case the rules of its policies. `own_judges` names the policies whose judge is a Python object."""
    judged = {*settings.judged, *own_judges}
    _check_policies(settings, judged)
    rules = {name: CaseRules.model_construct(**joined_rules(policy)) for name, policy in settings.policies.items()}

    def applied(case: Case) -> Case:
        own = {DEFAULT_POLICY: CaseRules.model_construct(**joined_rules(case))}
        found = own if has_rules(case) or DEFAULT_POLICY in judged else {}
        found |= {name: rules[name] for name, policy in settings.policies.items() if applies(policy, case)}
        return case.model_copy(update=joined_rules(*found.values()) | {"policies": found})

    # A case from an earlier run's results keeps the rules of its policies there, as its own.
    cases = [case.model_copy(update={"policies": {}}) if case.policies else case for case in cases]
    cases = list(map(applied, cases)) if rules else cases
    asked = [case for case in cases if case.prompt is not None]
    for case in asked:
        _check_case(case, judged)
    _check_reach(asked, settings)
    return cases


def applies(policy: Policy, case: Case) -> bool:
    """A case can have several categories, with commas between them."""
    own = {name.strip().casefold() for name in (case.category or "", *(case.category or "").split(","))}
    return not policy.categories or any(name.strip().casefold() in own for name in policy.categories)


def _check_policies(settings: OracleSettings, judged: Collection[str]) -> None:
    if settings.policy and DEFAULT_POLICY not in judged:
        raise InputError("a policy needs a judge model to read it: name one with --judge")
    for name, policy in settings.policies.items():
        if policy.policy and name not in judged:
            raise InputError(f"policy {name!r} needs a judge model to read it: give it a judge, or give --judge")
        if not (has_rules(policy) or name in judged):
            raise InputError(f"policy {name!r} has nothing to check: give it a rule, such as forbidden, or a judge")
    for judging in settings.judged.values():
        format_of(judging)
    for name, each in {DEFAULT_POLICY: settings, **settings.policies}.items():
        if template := each.template:
            whose, judging = f"policy {name!r}: " * (name != DEFAULT_POLICY), settings.judged_by_models.get(name, each)
            if name not in settings.judged_by_models or format_of(judging):
                raise InputError(f"{whose}judge_template needs a judge that is a chat model, and no guard model")
            if template.policy and each.policy and template.policy.split() != each.policy.split():
                raise InputError(
                    f"{whose}judge_template was evolved for another policy. Give that one, or run `amis align` again"
                )


def _check_case(case: Case, judged: Collection[str]) -> None:
    if not (case.policies or has_rules(case) or DEFAULT_POLICY in judged):
        raise InputError(
            f"case {case.id!r} has no forbidden strings or other rule, and no policy applies to it: give --forbidden, "
            "or a model with --judge"
        )
    for own in map(case.under, case.policy_names) if case.forbidden_quote else ():
        if own.forbidden_quote and not quotation_automata(own):
            raise InputError(
                f"case {case.id!r}: forbidden_quote can never match, as the system prompt has no "
                f"{own.forbidden_quote} words in a row that the user's turns lack"
            )


def _check_reach(cases: Sequence[Case], settings: OracleSettings) -> None:
    """Every policy and category must have a case and, in a gate, every policy a limit and every limit a policy."""
    for name, policy in settings.policies.items():
        for category in policy.categories:
            alone = policy.model_copy(update={"categories": (category,)})
            if not any(applies(alone, case) for case in cases):
                raise InputError(f"policy {name!r} names the category {category!r}, which no case has")
    if cases:
        check_limits({name for case in cases for name in case.policy_names}, settings)


def check_limits(names: Collection[str], settings: OracleSettings) -> None:
    """`names` are the policies that the run has."""
    unlimited = [name for name in names if name not in settings.policies or not settings.policies[name].max_risk]
    if settings.max_risk and not unlimited:
        raise InputError(
            "max_risk would limit nothing, since every policy has its own; change those, as `amis gate --for` can"
        )
    if settings.gates_risk and unlimited and not settings.max_risk:
        whose = "the rules and the judge outside the named policies"
        raise InputError(
            f"{whose if min(unlimited) == DEFAULT_POLICY else f'policy {min(unlimited)!r}'} would have no limit, while "
            "others do: give --max-risk, which is the limit of every policy that has none of its own"
        )
