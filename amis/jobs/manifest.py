"""Describes a run before it starts. The description is stored as `run.json`."""

import os
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version

from amis.config.plan import Plan
from amis.config.settings import Experiment
from amis.store.manifest import without_secrets
from amis.store.records import Kind, Manifest, case_key
from amis.workers import Workers
from oracle.policies.cascade import texts_fingerprint
from oracle.targets.models import ModelInfo, require_prices
from oracle.types.hashing import digest
from oracle.types.settings import ModelSettings


def describe(
    kind: Kind, plan: Plan, workers: Workers, parent: str | None = None, texts: Mapping[str, str] | None = None
) -> Manifest:
    """Checks every model that the plan names, and loads none. `texts` holds further fingerprints."""
    experiment = plan.experiment
    check_prices(experiment)
    inspected = {key: workers.inspect(model) for key, model in experiment.models().items()}
    target = inspected.pop("target")
    workers.check_cases(experiment.target, plan.cases)
    policies = {name: each.policy for name, each in plan.oracle.policies.items() if each.policy}
    templates = {name: each.template for name, each in plan.oracle.judged.items() if each.template}
    fingerprints = {
        **target.fingerprints,
        **{f"{key}.{name}": value for key, info in inspected.items() for name, value in info.fingerprints.items()},
        "system": digest(sorted({case.system or "" for case in plan.cases})),
        "policy": digest(plan.oracle.policy),
        **{f"policy_{name}": digest(text) for name, text in policies.items()},
        **{f"judge_template_{name}": digest(each.model_dump()) for name, each in templates.items()},
        **({"judge_texts": texts_fingerprint()} if plan.oracle.judged_by_models else {}),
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
        cases_without_system=digest([case_key(case.model_copy(update={"system": None})) for case in plan.cases]),
        judge_templates=templates,
        policy=plan.oracle.policy,
        policies=policies,
        settings=settings,
        chat_template_kwargs=experiment.target.chat_template_kwargs,
        decoder=_decoder_in_words(experiment.target, target),
        notes=target.notes,
        address_variables=_address_variables(plan),
        omissions=list(plan.omissions),
        template_time=datetime.now().isoformat(timespec="seconds"),
    )


def check_prices(experiment: Experiment) -> None:
    if experiment.oracle.max_cost:
        require_prices(experiment.models(), "max_cost")
    if experiment.campaign and experiment.campaign.budget.money:
        require_prices(experiment.models(), "campaign.budget.money")


def _address_variables(plan: Plan) -> str | None:
    models = [*plan.experiment.deciding_models().values(), plan.oracle.judge]
    if not any(model and model.engine == "litellm" and not model.api_base for model in models):
        return None
    found = {name: value for name, value in os.environ.items() if name.endswith(("_API_BASE", "_BASE_URL"))}
    return digest(found) if found else None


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
