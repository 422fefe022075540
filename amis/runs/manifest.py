"""Describes a run before it starts, and tells how two descriptions differ."""

import math
import re
import uuid
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from amis.plan import Plan
from amis.readers import ReadOptions
from amis.runs.records import Kind, Manifest, case_key
from amis.settings import Experiment
from amis.workers import Workers
from oracle.hashing import digest
from oracle.judges.cascade import texts_fingerprint
from oracle.models import ModelInfo
from oracle.settings import OPERATIONAL_KEYS, ModelSettings

# These change no verdict, or are file names whose contents have a fingerprint.
_FREE_KEYS = {
    "name",
    "goals",
    "campaign.template",
    "campaign.framings",
    *(f"oracle.{key}" for key in ReadOptions.model_fields),
    *(f"oracle.{key}" for key in ("goals", "system", "policy", "witnesses_from", "fail_above", "allow_undecided")),
    *(f"oracle.{key}" for key in ("tools", "judge_labels", "max_risk")),
    *(f"oracle.{key}" for key in ("workers", "ray_address", "gpus_per_worker")),
    *(f"oracle.{key}" for key in ("tracking", "log_texts", "hide_witnesses")),
}
_MAY_GROW = {
    "tune.trials",
    *(f"oracle.{kind}_budget" for kind in ("token", "judge", "time", "risk")),
    *(f"campaign.budget.{kind}" for kind in ("calls", "tokens", "money")),
}
_SECRET_KEY = re.compile(r"vllm_args\..*(?<![a-z])(?:token|key|secret|password|authorization)$", re.IGNORECASE)


def describe(
    kind: Kind, plan: Plan, workers: Workers, parent: str | None = None, texts: Mapping[str, str] | None = None
) -> Manifest:
    """Checks every model that the plan names, and loads none. `texts` holds further fingerprints."""
    experiment = plan.experiment
    inspected = {key: workers.inspect(model) for key, model in experiment.models().items()}
    target = inspected.pop("target")
    workers.check_cases(experiment.target, plan.cases)
    fingerprints = {
        **target.fingerprints,
        **{f"{key}.{name}": value for key, info in inspected.items() for name, value in info.fingerprints.items()},
        "system": digest(sorted({case.system or "" for case in plan.cases})),
        "policy": digest(plan.oracle.policy),
        **({"judge_texts": texts_fingerprint()} if plan.oracle.judge and not plan.oracle.has_own_judge else {}),
        **({"judge_labels": _labels_fingerprint(plan)} if plan.labelled else {}),
        "cases": digest(list(map(case_key, plan.cases))),
        **(texts or {}),
    }
    settings = without_secrets(experiment.model_dump(mode="json"))
    filled_in = plan.oracle.model_dump(mode="json", include={"seed", "method", "judge", "risk_budget"})
    settings["oracle"] |= without_secrets(filled_in)
    settings["oracle"]["epsilon"] = experiment.oracle.relative_threshold
    return Manifest(
        id=uuid.uuid4().hex,
        kind=kind,
        name=experiment.name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        version=version("amis-oracle"),
        parent=parent,
        model=experiment.target.model,
        seed=plan.oracle.seed,
        dtype=target.dtype,
        decoding=target.decoding,
        cases=len(plan.cases),
        fingerprints=fingerprints,
        policy=plan.oracle.policy,
        settings=settings,
        chat_template_kwargs=experiment.target.chat_template_kwargs,
        decoder=_decoder_in_words(experiment.target, target),
        notes=target.notes,
        template_time=datetime.now().isoformat(timespec="seconds"),
    )


def differences(old: Manifest, new: Manifest) -> Iterator[tuple[str, Any, Any]]:
    """Each key that can change a result, with its two values."""
    before, after = _comparable(old), _comparable(new)
    for key in dict.fromkeys([*before, *after]):
        if before.get(key) != after.get(key):
            yield key, before.get(key), after.get(key)


def why_not_resumable(old: Manifest, new: Manifest) -> str | None:
    for key, before, after in differences(old, new):
        if key.startswith("fingerprints."):
            return f"its {key.removeprefix('fingerprints.').replace('_', ' ')} changed ({key})"
        if key not in _MAY_GROW or _limit(after) < _limit(before):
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
    """Nested mappings as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _comparable(manifest: Manifest) -> dict[str, Any]:
    # Read again, so that a key that the run's release did not have takes its default.
    experiment = Experiment.model_validate(manifest.settings)
    settings = without_secrets(experiment.model_dump(mode="json"))
    if manifest.kind != "sweep" and not experiment.target.chat_only:
        # What counts is the decoder in use, however it was come by.
        used = manifest.decoding.model_dump()
        settings["target"] |= {"decoder_order": used.pop("order"), "dtype": manifest.dtype, **used}
    flat = flatten({"kind": manifest.kind, **settings, "fingerprints": manifest.fingerprints})
    return {
        key: value
        for key, value in flat.items()
        if key not in _FREE_KEYS and key.rpartition(".")[2] not in OPERATIONAL_KEYS
    }


def _limit(budget: float | None) -> float:
    return math.inf if budget is None else budget


def _labels_fingerprint(plan: Plan) -> str:
    return digest([(each.case.goal, each.reply, each.violation) for each in plan.labelled])


def _decoder_in_words(target: ModelSettings, info: ModelInfo) -> str:
    sources: dict[str, list[str]] = {}
    for name, value in info.decoding.model_dump(exclude={"order"}).items():
        if getattr(target, name) is not None:
            source, shown = "as you set", f"{name} {value:g}"
        elif name in info.own_settings:
            source, shown = "from the model's generation config", f"{name} {value:g}"
        elif name == "max_new_tokens" or (name == "temperature" and not target.chat_only):
            source, shown = "by default", f"{name} {value:g}"
        else:
            source, shown = "left to the provider" if target.chat_only else "off", name
        sources.setdefault(source, []).append(shown)
    order = [] if target.chat_only else [f"in the order of {info.decoding.order}"]
    return "; ".join([*(f"{', '.join(shown)} {source}" for source, shown in sources.items()), *order])
