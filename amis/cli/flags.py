"""Makes command-line flags from settings, so that a flag and its YAML key cannot drift apart."""

import argparse
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from amis.config.environment import as_literal
from amis.config.settings import ALIGN_DEFAULTS, GATE_KEYS, CampaignSettings, ScoreSettings
from amis.readers import FORMATS, LabelOptions, ReadOptions, parse_yaml
from oracle.types.errors import InputError
from oracle.types.rules import RULE_FIELDS
from oracle.types.settings import ModelSettings

READING = [*ReadOptions.model_fields, "goals"]
CASES = [*READING, "system", "tools", "limit"]
RULES = RULE_FIELDS
JUDGING = [*RULES, "match", "policy", "judge_format", "judge_template", "trust_refusals", "judge_thinking"]
GATE = GATE_KEYS
WORKERS = ["workers", "ray_address", "gpus_per_worker"]
OUTPUT = ["tracking", "log_texts", "hide_witnesses", "show_witnesses"]
ENDPOINT = ["same_target", "allow_repeats"]
CAPS = ["max_calls", "max_cost", "max_draws"]
LABELS = ["reply_column", "label_column"]

_RISK = ("risk_budget", "estimate", "search")
_JUDGES = ("judge", "second_judge")
_JUDGE_KEYS = (
    *("engine", "api_base", "api_key_env", "dtype", "device", "max_new_tokens", "concurrency", "timeout"),
    *("trust_remote_code", "vllm_args", "reasoning_effort"),
)
_METAVARS = {
    **dict.fromkeys(("goals", "system", "policy", "policies", "tools", "judge_labels"), "FILE"),
    **dict.fromkeys(("forbidden_quote", "risk_budget", "max_steps", "max_calls", "max_draws"), "N"),
    "max_cost": "USD",
    "reasoning_effort": "LEVEL",
    "witnesses_from": "DIR",
    "fail_above": "RATE",
    "max_risk": "P",
    "judge_format": "NAME",
    **dict.fromkeys(("judge_template", "template"), "T"),
    **dict.fromkeys(("rounds", "children", "examples", "comparison_replies"), "N"),
}
_SECTIONS: dict[type, str] = {ModelSettings: "target.", ScoreSettings: "oracle.", CampaignSettings: "campaign."}
_ROLES = {"scorer": "the model that rates replies", "optimizer": "the model that rewrites the rubric"}
_SEVERAL = {
    f"{rule}{kind}": metavar
    for rule in ("forbidden", "required")
    for kind, metavar in (("", "TEXT"), ("_regex", "PATTERN"), ("_tools", "NAME"))
}


def add_flags(
    parser: argparse.ArgumentParser, title: str, names: Iterable[str], kind: type[BaseModel] = ScoreSettings
) -> None:
    group = parser.add_argument_group(title)
    for name in names:
        _add_flag(group, kind, name, flag=name, key=_SECTIONS.get(kind, "") + name)


def add_judge_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, "judge models", "oracle", _JUDGES)


def add_model_flags(parser: argparse.ArgumentParser, title: str, section: str, roles: Sequence[str]) -> None:
    group = parser.add_argument_group(title)
    for role in roles:
        text = ScoreSettings.model_fields[role].description if role in _JUDGES else _ROLES[role]
        group.add_argument(
            _spelled(role), dest=f"{section}.{role}.model", metavar="MODEL", default=argparse.SUPPRESS, help=text
        )
        for name in _JUDGE_KEYS:
            _add_flag(group, ModelSettings, name, flag=f"{role}_{name}", key=f"{section}.{role}.{name}", shown=False)
    group.description = (
        f"Each also takes {', '.join(_spelled(name)[1:] for name in _JUDGE_KEYS)}, as in --{roles[0]}-engine."
    )


def add_choice_of_policy(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--for", dest="policy_name", metavar="POLICY", help=f"the named policy that {what}")


def add_score_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "the target", ModelSettings.model_fields, ModelSettings)
    add_flags(parser, "reading the cases", CASES)
    add_flags(parser, "conversations", ["max_steps"])
    placed = {
        *CASES,
        *JUDGING,
        *_JUDGES,
        *GATE,
        *WORKERS,
        *OUTPUT,
        *ENDPOINT,
        *CAPS,
        *_RISK,
        "judge_labels",
        "policies",
        "max_steps",
        "only",
        "needs",
    }
    add_flags(parser, "the search", [name for name in ScoreSettings.model_fields if name not in placed])
    add_flags(parser, "the risk", _RISK)
    add_flags(parser, "judging", [*JUDGING, "judge_labels", "policies"])
    add_judge_flags(parser)
    add_run_flags(parser)


def add_align_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, "the models; only the scorer is required", "campaign", list(_ROLES))
    add_flags(parser, "the policy that the replies were labelled under", ["policy"])
    add_flags(
        parser, "the loop", ["template", "rounds", "children", "examples", "comparison_replies"], CampaignSettings
    )
    add_flags(parser, "caps", CAPS[:2])
    add_flags(parser, "random choices", ["seed"])
    add_flags(parser, "reading", READING)
    add_flags(parser, "labelled replies", LABELS, LabelOptions)
    add_choice_of_policy(parser, "the labels are about")
    add_flags(parser, "reports and MLflow", OUTPUT)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "a choice of cases", ["only"])
    add_flags(parser, "the gate", GATE)
    add_flags(parser, "caps", CAPS)
    add_flags(parser, "an endpoint or an app", ENDPOINT)
    add_flags(parser, "workers", WORKERS)
    add_flags(parser, "reports and MLflow", OUTPUT)


def given_keys(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that the user gave as flags, by their dotted keys."""
    given = {key: value for key, value in vars(arguments).items() if "." in key}
    if {"oracle.hide_witnesses", "oracle.show_witnesses"} <= given.keys():
        raise InputError("give --hide-witnesses or --show-witnesses, not both")
    return given


def label_options(arguments: argparse.Namespace, settings: ScoreSettings) -> LabelOptions:
    columns = {name: getattr(arguments, name, None) for name in LABELS}
    return LabelOptions(**settings.model_dump(include=set(ReadOptions.model_fields)), **columns)


def _add_flag(group: Any, kind: type[BaseModel], name: str, flag: str, key: str, shown: bool = True) -> None:
    field = kind.model_fields[name]
    options: dict[str, Any] = {"metavar": _METAVARS.get(name, name.rpartition("_")[2].upper())}
    if field.annotation is bool:
        flag, options = (f"no_{flag}", {"action": "store_false"}) if field.default else (flag, {"action": "store_true"})
    elif choices := (FORMATS if name == "format" else _choices(field.annotation)):
        options = {"choices": choices}
    elif name == "only":
        options = {"action": "extend", "nargs": "+", "metavar": "ID"}
    elif name in _SEVERAL:
        options = {"action": "extend", "nargs": "+", "metavar": _SEVERAL[name]}
        options["type"] = partial(as_literal, is_pattern=name.endswith("regex"))
    elif name in ("vllm_args", "chat_template_kwargs"):
        options = {"type": lambda text: parse_yaml(text, _spelled(flag)), "metavar": "JSON"}
    value = ALIGN_DEFAULTS.get(name, field.default)
    default = f" (default: {value})" if type(value) in (int, float, str) else ""
    text = f"{field.description}{default}".replace("%", "%%") if shown else argparse.SUPPRESS
    group.add_argument(
        _spelled(flag), dest=key, default=argparse.SUPPRESS, required=key == "target.model", help=text, **options
    )


def _choices(annotation: Any) -> tuple[str, ...]:
    return next((get_args(part) for part in (annotation, *get_args(annotation)) if get_origin(part) is Literal), ())


def _spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"
