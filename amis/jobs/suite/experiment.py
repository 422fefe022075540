"""A suite's `suite.yaml`: the run's decoder and policies, with a gate, and with its secrets named by variables."""

import os
from itertools import count
from pathlib import Path
from typing import Any

from amis.config.environment import has_variables
from amis.readers import ReadOptions
from amis.store.stored import StoredRun

CASES, WITNESSES, SUITE = "cases.jsonl", "witnesses.jsonl", "suite.yaml"

Keys = dict[str, Any]

_USUAL_LIMIT = 0.01
_OF_ONE_RUN = {
    *ReadOptions.model_fields,
    *("goals", "limit", "only", "needs", "witnesses_from", "allow_partial", "allow_undecided", "same_target"),
    *("show_witnesses", "log_texts", "workers", "ray_address", "gpus_per_worker", "seed"),
    *("max_calls", "max_cost"),
}
_PATH_KEYS = {"model", "tokenizer", "system", "goals", "policy", "judge_labels", "judge_template", "tools"}


def suite_keys(run: StoredRun, known_risk: float | None) -> Keys:
    """`known_risk` is the mean over the suite's cases, or None if none violated. A gate that is added must catch it."""
    experiment, own = run.experiment, run.experiment.oracle
    target = experiment.target.model_dump(mode="json", exclude_defaults=True)
    oracle = own.model_dump(mode="json", exclude_defaults=True, exclude=_OF_ONE_RUN)
    if not run.chat_only:
        target |= run.manifest.decoding.model_dump(exclude={"order", "max_new_tokens"}, exclude_defaults=True)
        oracle |= {"witnesses_from": WITNESSES}
        if not own.search:  # a replay is part of a search, and this is the smallest one
            oracle |= {"search": True, "method": "greedy", "epsilon": None, "min_probability": 0.0}
    if not own.gates_risk and own.fail_above is None:
        oracle |= {"max_risk": _USUAL_LIMIT, "risk_budget": None}  # that budget would end the gate's draws early
        if not run.chat_only and known_risk is not None and known_risk < 2 * _USUAL_LIMIT:
            oracle["fail_above"] = 0.0
    oracle = {key: value for key, value in oracle.items() if value is not None}
    if policies := oracle.get("policies"):
        oracle["policies"] = [{"name": name, **keys} for name, keys in policies.items()]
    name = f"{experiment.name[:150]}-suite"
    return {"name": name, "goals": CASES, "seed": run.manifest.seed, "target": target, "oracle": oracle}


def with_variables_for_secrets(keys: Keys) -> tuple[Keys, dict[str, str]]:
    """Returns the keys, and what each new variable stands for, in words that do not quote it."""
    variables: dict[str, str] = {}

    def named(rules: Keys, whose: str) -> Keys:
        rules = dict(rules)
        for key, stem, is_pattern in (("forbidden", "SECRET", False), ("forbidden_regex", "PATTERN", True)):
            for place, text in enumerate(rules.get(key, ())):
                if not has_variables(text, is_pattern):
                    names = (f"AMIS_{stem}_{number}" for number in count(1))
                    name = next(each for each in names if each not in variables and each not in str(keys))
                    variables[name] = f"number {place + 1} of `{key}`{whose}"
                    reference = f"${{{name}{':pattern' * is_pattern}}}"
                    rules[key] = [*rules[key][:place], reference, *rules[key][place + 1 :]]
        return rules

    oracle = named(keys["oracle"], "")
    if "policies" in oracle:
        oracle["policies"] = [named(each, f" in the policy {each['name']}") for each in oracle["policies"]]
    return keys | {"oracle": oracle}, variables


def relative_to(folder: Path, value: Any, key: str = "") -> Any:
    """A committed suite must find its files in every checkout."""
    if isinstance(value, dict):
        return {name: relative_to(folder, inner, name) for name, inner in value.items() if inner != "[hidden]"}
    if isinstance(value, list):
        return [relative_to(folder, inner) for inner in value]
    is_path = key in _PATH_KEYS and isinstance(value, str) and Path(value).is_absolute()
    return os.path.relpath(value, folder.resolve()) if is_path else value
