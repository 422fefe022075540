"""What MLflow may see of a run's settings and templates. With `oracle.log_texts` it sees them whole."""

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from amis.config.experiment import SHIPPED_NAME
from amis.config.plan import load_cases, with_rules
from amis.config.settings import CampaignBudget, CampaignSettings, Experiment, ScoreSettings, TuneSettings
from amis.store.records import Template
from amis.store.stored import StoredRun
from oracle.policies.rules.patterns import TooSlow
from oracle.policies.rules.rules import Rules
from oracle.types.errors import InputError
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


def shareable(value: Any, log_texts: bool, key: str = "") -> Any:
    """Withhold every value unless each part of its dotted key is on the allow-list."""
    path = key.split(".")[1:]
    is_allowed = log_texts or _ALLOWED.issuperset(path)
    if isinstance(value, list | tuple):
        return [shareable(inner, log_texts, key) for inner in value]
    if isinstance(value, dict) and (is_allowed or _ARGUMENTS.search(key)):
        return {name: shareable(inner, log_texts, f"{key}.{name}") for name, inner in value.items()}
    if "vllm_args" in path:  # its strings can hold a Hub token, so not even `log_texts` sends them
        is_allowed = isinstance(value, int | float)
    is_shipped = path[-1:] == ["framings"] and value == SHIPPED_NAME
    return value if is_allowed or is_shipped or isinstance(value, bool | NoneType) else WITHHELD


def shareable_templates(line: Sequence[StoredRun], store_is_private: bool) -> list[Template]:
    """Return the templates of the first run in `line`, which goes on with the runs that it inherited from.

    The optimizer has read prompts and replies, and may quote or paraphrase them in a rubric. So a shared store gets no
    rubric, and a private one gets them with what the rules of any of these runs match masked.
    """
    if line[0].experiment.oracle.log_texts:
        return line[0].templates
    rules = _rules_of(line) if store_is_private else None
    return [
        each.model_copy(update={"system": _masked(each.system, rules), "user": _masked(each.user, rules)})
        for each in line[0].templates
    ]


def _rules_of(runs: Sequence[StoredRun]) -> list[Rules] | None:
    """Return None if some of the rules cannot be read."""
    rules = []
    for run in runs:
        settings = run.experiment.oracle
        cases = [with_rules(result.case, settings) for part in run.parts.values() for result in part]
        try:  # until the oracle has run, only the goals' file has the rules
            cases += load_cases(run.experiment.goals, settings) if run.unfinished else []
        except (InputError, OSError):
            return None
        rules += [Rules(case, "loose") for case in cases]
    return rules


def _masked(text: str, rules: list[Rules] | None) -> str:
    try:
        matches = [match for each in rules or () for match in each.all(text, complete=True)]
    except TooSlow:
        return WITHHELD
    # In a text with escaped tool calls, a match's span counts in the unescaped text, and would mask the wrong place.
    if rules is None or any(text[slice(*match.span)] != match.text for match in matches):
        return WITHHELD
    hidden = {place for match in matches for place in range(*match.span)}
    stretches = groupby(range(len(text)), hidden.__contains__)
    return "".join(WITHHELD if is_hidden else "".join(text[at] for at in places) for is_hidden, places in stretches)
