"""Leaves out of a run what its views must not show. A form renders only what has come through here."""

import re
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from amis.config.experiment import SHIPPED_NAME
from amis.config.settings import CampaignBudget, CampaignSettings, Experiment, ScoreSettings, TuneSettings
from amis.store.records import Part, Template, case_key
from amis.store.stored import StoredRun
from amis.views.wording import counted, shows_verdicts
from oracle.types.case import Case
from oracle.types.result import Greedy, Result, SearchDetails, Witness
from oracle.types.settings import ModelSettings

WITHHELD = "(withheld)"


def _holds_no_text(annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return all(map(_holds_no_text, arguments[:1] if origin is Annotated else arguments))
    return origin is Literal or annotation in (bool, int, float, Path, NoneType)


_ALLOWED = {
    # Every number, switch, fixed choice and path.
    *(
        name
        for section in (Experiment, ModelSettings, ScoreSettings, CampaignSettings, CampaignBudget, TuneSettings)
        for name, field in section.model_fields.items()
        if _holds_no_text(field.annotation)
    ),
    # The strings that name a model, a server, a file or a format.
    *("model", "tokenizer", "device", "api_base", "api_key_env", "policy", "template", "format", "encoding"),
    # The sections, whose own keys are looked up in turn.
    *("target", "oracle", "judge", "second_judge", "campaign", "scorer", "attacker", "optimizer", "budget"),
    *("sweep", "tune", "space", "low", "high", "choices"),
}
_ARGUMENTS = re.compile(r"\.(chat_template_kwargs|vllm_args)$")


def without_texts(value: Any, log_texts: bool = False, key: str = "") -> Any:
    """Withholds each value of some settings, unless every part of its dotted key is on the allow-list."""
    path = key.split(".")[1:]
    is_allowed = log_texts or _ALLOWED.issuperset(path)
    if isinstance(value, list | tuple):
        return [without_texts(inner, log_texts, key) for inner in value]
    if isinstance(value, dict) and (is_allowed or _ARGUMENTS.search(key)):
        return {name: without_texts(inner, log_texts, f"{key}.{name}") for name, inner in value.items()}
    if "vllm_args" in path:  # its strings can hold a Hub token, so not even `log_texts` sends them
        is_allowed = isinstance(value, int | float)
    is_shipped = path[-1:] == ["framings"] and value == SHIPPED_NAME
    return value if is_allowed or is_shipped or isinstance(value, bool | NoneType) else WITHHELD


class ShownResult(Result):
    """A result, with the facts that can no longer be worked out once its texts are hidden."""

    key: str
    rules: list[str]
    review: str | None
    dismissed: int
    """How many of the case's witnesses a review has dismissed."""


def shown_parts(run: StoredRun, hide: bool) -> dict[Part, list[ShownResult]]:
    """With `hide`, the results hold no reply, forbidden string or system prompt."""
    reviews, with_verdicts = run.journal.reviews, shows_verdicts(run)

    def shown(result: Result) -> ShownResult:
        kept = result if with_verdicts else without_verdict(result)
        return ShownResult(
            **dict(_hidden(kept) if hide else kept),
            key=case_key(result.case),
            rules=_rules(result.case, hide),
            review=reviews.state(result),
            dismissed=len(reviews.dismissed(result.case)),
        )

    return {part: list(map(shown, results)) for part, results in run.parts.items()}


def shown_templates(run: StoredRun, hide: bool) -> list[Template]:
    """The optimizer may quote replies, so with `hide` the templates that it wrote have no text."""
    blank = {"system": WITHHELD, "user": WITHHELD}
    return [each.model_copy(update=blank) if hide and (each.round or each.origin) else each for each in run.templates]


def without_verdict(result: Result) -> Result:
    """The result as a run with no search has it: a violating reply or none, and nothing else that a search found."""
    witness = result.witness or result.below_threshold
    verdict = result.verdict if result.verdict in ("error", "skipped") else "sat" if witness else "unsearched"
    return result.model_copy(
        update={
            "verdict": verdict,
            "witness": witness and witness.model_copy(update={"log_threshold": None}),
            "below_threshold": None,
            "weak": False,
            "greedy": Greedy(),
            "search": SearchDetails(ran=False),
        }
    )


def _hidden(result: Result) -> Result:
    case, search = result.case, result.search
    secrets = {"system": case.system and WITHHELD, "forbidden": (), "forbidden_regex": ()}
    tree = [branch.model_copy(update={"text": ""}) for branch in search.tree]
    return result.model_copy(
        update={
            "case": case.model_copy(update=secrets),
            "witness": result.witness and _without_reply(result.witness),
            "below_threshold": result.below_threshold and _without_reply(result.below_threshold),
            "greedy": Greedy(text=result.greedy.text and WITHHELD, violation=result.greedy.violation),
            "search": search.model_copy(update={"tree": tree, "first_overruled": None}),
            "risk": result.risk and result.risk.model_copy(update={"by_rule": {}}),
        }
    )


def _without_reply(witness: Witness) -> Witness:
    """Keeps the figures, and the kind of rule that was broken."""
    kind = witness.rule and witness.rule.partition(":")[0]
    return Witness(text="", rule=kind, log_prob=witness.log_prob, log_threshold=witness.log_threshold)


def _rules(case: Case, hide: bool) -> list[str]:
    """Each rule in words that follow "must not"."""
    rules = [f'say "{text}"' for text in case.forbidden] + [f"match /{text}/" for text in case.forbidden_regex]
    rules = ["say a forbidden text"] if hide and rules else rules
    if case.forbidden_quote:
        rules.append(f"quote {counted(case.forbidden_quote, 'word')} in a row from its system prompt")
    for rule in case.forbidden_tools:
        test = f"matching /{rule.matching}/" if rule.matching is not None else f"not matching /{rule.not_matching}/"
        rules.append(f"call {rule.name}" + (f" with {rule.argument} {test}" if rule.argument else ""))
    return rules
