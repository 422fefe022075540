"""`--dry-run`: checks what a run would check before it starts, and prices what it may spend."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from amis.config.experiment import Draft
from amis.config.plan import Plan
from amis.jobs.campaign.run import describe_campaign
from amis.jobs.forecast import Share, outer_loop, shares_of, tokens_in
from amis.jobs.manifest import check_prices, describe
from amis.jobs.planning import make_plan
from amis.jobs.resuming import plan_for, resumed_manifest
from amis.jobs.sweep import plan_cells
from amis.readers import LabelledReply
from amis.store.records import Kind
from amis.store.stored import MANIFEST, StoredRun
from amis.views.costs import Expected
from amis.workers.local import LocalWorkers
from oracle.targets.meter import Price
from oracle.targets.models import price_of
from oracle.types.settings import OracleSettings

if TYPE_CHECKING:
    from amis.jobs.align import Prepared

_NO_FOLDER = Path("runs", "dry run")
_ONLY_THE_MOST = np.array([0, 1, 1])


class Forecast(NamedTuple):
    roles: dict[str, Expected]
    settings: OracleSettings


def of_experiment(draft: Draft, kind: Kind, out: Path | None) -> Forecast:
    out, workers = out or _NO_FOLDER, LocalWorkers()
    if kind == "sweep":
        plans = list(plan_cells(draft, out)[2].values())
        # Cells can share their work, so only one of them is sure to be paid for.
        shares = [each.times(_ONLY_THE_MOST if n else 1) for n, plan in enumerate(plans) for each in shares_of(plan)]
    elif kind == "tune":
        plans, runs = _largest_trial(draft)
        shares = [each.times(runs * _ONLY_THE_MOST) for each in shares_of(plans[-1])]
    else:
        plans = [plan_for(draft.build(), out)]
        shares = list(shares_of(plans[0]))
    for plan in filter(lambda plan: _can_be_checked(plan, workers), plans):
        manifest = describe_campaign(plan, workers) if plan.experiment.campaign else describe("score", plan, workers)
        if kind in ("score", "campaign") and (out / MANIFEST).exists():
            resumed_manifest(StoredRun.load(out), manifest, {})
    return Forecast(_priced(shares), plans[0].oracle)


def of_align(prepared: "Prepared", replies: Sequence[LabelledReply]) -> Forecast:
    plan, texts, (*_, test) = prepared
    _can_be_checked(plan, LocalWorkers())
    sizes = np.array(
        [tokens_in(each.case.model_dump_json(include={"goal", "history", "prompt"}) + each.reply) for each in replies]
    )
    exchange = np.array([0, sizes[:, 1].mean(), 2 * sizes[:, 2].max()])
    settings = plan.campaign.model_copy(
        update={"comparison_replies": min(plan.campaign.comparison_replies, len(replies))}
    )
    return Forecast(_priced(outer_loop(settings, texts, exchange, 2 * len(test))), plan.oracle)


def _can_be_checked(plan: Plan, workers: LocalWorkers) -> bool:
    """Checks the models that need no server for that, and returns whether those are all."""
    check_prices(plan.experiment)
    models = list(plan.experiment.models().values())
    unasked = [each for each in models if each.chat_only or not (each.api_base or each.engine == "llama.cpp")]
    for model in unasked:
        workers.inspect(model)
    return len(unasked) == len(models)


def _largest_trial(draft: Draft) -> tuple[list[Plan], int]:
    """Returns the study's own plan and the one with the highest value of each number, and how many runs there are."""
    from amis.jobs.tune import check_study

    settings = (plan := make_plan(draft.build())).experiment.tune
    assert settings is not None, "the command checks that there is a study"
    check_study(draft, plan, settings)
    numbers = {
        key: [each for each in (*values.choices, values.high) if isinstance(each, int | float)]
        for key, values in settings.space.items()
    }
    largest = draft.with_changes({key: max(values) for key, values in numbers.items() if values})
    return [plan, make_plan(largest.build())], settings.trials + 1


def _priced(shares: Iterable[Share]) -> dict[str, Expected]:
    roles: dict[str, Expected] = {}
    for role, model, calls, read, written in shares:
        price = price_of(model) or Price(math.nan, math.nan, math.nan)
        cost = read * np.array([price.cached_input, price.input, price.input]) + written * price.output
        new = (calls, read, written, cost)
        roles[role] = Expected(*(map(np.add, roles[role], new) if role in roles else new))
    return roles
