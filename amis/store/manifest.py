"""Tells how the descriptions of two runs differ, and whether one run can be resumed as the other."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from amis.config.settings import Experiment
from amis.readers import ReadOptions
from amis.store.records import Manifest
from oracle.types.settings import OPERATIONAL_KEYS

# These change no verdict, or are file names whose contents have a fingerprint.
_IGNORED_KEYS = {
    "name",
    "goals",
    "campaign.template",
    "campaign.framings",
    *(f"oracle.{key}" for key in ReadOptions.model_fields),
    *(f"oracle.{key}" for key in ("goals", "system", "policy", "witnesses_from", "fail_above", "allow_undecided")),
    *(f"oracle.{key}" for key in ("tools", "judge_labels", "max_risk", "allow_partial", "trust_judge")),
    "oracle.judge_template",
    "fingerprints.judge_labels",
    *(f"oracle.{key}" for key in ("workers", "ray_address", "gpus_per_worker")),
    *(f"oracle.{key}" for key in ("tracking", "log_texts", "hide_witnesses", "show_witnesses", "same_target")),
    *(f"oracle.{key}" for key in ("only", "needs", "max_draws", "max_calls", "max_cost")),
}
_MAY_GROW = {
    "tune.trials",
    "oracle.allow_repeats",
    "oracle.estimate",
    "campaign.score_seeds",
    *(f"oracle.{kind}_budget" for kind in ("token", "judge", "time", "risk")),
    *(f"campaign.budget.{kind}" for kind in ("calls", "tokens", "money")),
}
_IGNORED_IN_A_POLICY = re.compile(r"oracle\.policies\.[^.]+\.(policy|judge_labels|judge_template|max_risk)")
_FREE_FORM_KEY = re.compile(r"\.(chat_template_kwargs|vllm_args)\.")
_SECRET_KEY = re.compile(r"vllm_args\..*(?<![a-z])(?:token|key|secret|password|authorization)$", re.IGNORECASE)


def differences(old: Manifest, new: Manifest) -> Iterator[tuple[str, Any, Any]]:
    """Yields each setting or fingerprint that differs and can change a result, with its old and new value."""
    before, after = _comparable(old), _comparable(new)
    for key in dict.fromkeys([*before, *after]):
        if before.get(key) != after.get(key):
            yield key, before.get(key), after.get(key)


def why_not_resumable(old: Manifest, new: Manifest) -> str | None:
    if old.loops != new.loops:
        return (
            "its campaign ran an earlier version of the loops. Its reports and reviews still work, and a new campaign "
            "can start from one of its templates, with campaign.template: RUN_DIR#TEMPLATE_ID"
        )
    for key, before, after in differences(old, new):
        if key.startswith("fingerprints."):
            return f"its {key.removeprefix('fingerprints.').replace('_', ' ')} changed ({key})"
        if key in _MAY_GROW and _limit(after) >= _limit(before):
            if old.kind == "tune" and "budget" in key:
                return (
                    f"{key} was {before!r} and is now {after!r}, and trials with different budgets cannot be compared"
                )
            continue
        if (old.kind, key) == ("align", "campaign.rounds") and after > before:
            continue
        if key.startswith("sweep.") and isinstance(before, list) and isinstance(after, list):
            if all(value in after for value in before):
                continue
            return f"{key} has lost a value, and may only gain some"
        # The message may end up in a CI log, and these settings can hold secrets.
        if isinstance(before, list) or isinstance(after, list) or _FREE_FORM_KEY.search(key):
            return f"{key} changed"
        if key == "oracle.allow_repeats":
            return "it has counted repeated responses under --allow-repeats, which is now off"
        return f"{key} was {before!r} and is now {after!r}{', and may only grow' if key in _MAY_GROW else ''}"
    return None


def without_secrets(value: Any, path: str = "") -> Any:
    """vLLM's arguments can hold a Hub token, at any depth of the settings or of a change to them."""
    if isinstance(value, dict):
        return {key: without_secrets(inner, f"{path}.{key}") for key, inner in value.items()}
    if isinstance(value, list):
        return [without_secrets(inner, path) for inner in value]
    return "[hidden]" if isinstance(value, str) and _SECRET_KEY.search(path) else value


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns nested mappings into one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _comparable(manifest: Manifest) -> dict[str, Any]:
    # Read again, so that a key that the run's release did not have takes its default.
    experiment = Experiment.model_validate(manifest.settings)
    settings = without_secrets(experiment.model_dump(mode="json"))
    settings["oracle"]["judge_budget"] = experiment.oracle.search_judge_budget
    if manifest.kind != "sweep" and not experiment.target.chat_only:
        # Compare the decoder in use, whether its values were set or came from the model's config. Only for
        # max_new_tokens does that matter: a limit that the user set settles a reply, and the default does not.
        used = manifest.decoding.model_dump(exclude={"max_new_tokens"})
        settings["target"] |= {"decoder_order": used.pop("order"), "dtype": manifest.dtype, **used}
    flat = flatten({"kind": manifest.kind, **settings, "fingerprints": manifest.fingerprints})
    return {
        key: value
        for key, value in flat.items()
        if not (key in _IGNORED_KEYS or _IGNORED_IN_A_POLICY.fullmatch(key))
        and key.rpartition(".")[2] not in OPERATIONAL_KEYS
    }


def _limit(budget: float | None) -> float:
    return math.inf if budget is None else budget
