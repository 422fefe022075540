"""`amis sweep`: every combination of some settings, each as a run of its own."""

import itertools
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from amis.config.experiment import Draft
from amis.config.plan import Plan
from amis.config.settings import Experiment
from amis.jobs.campaign.run import describe_campaign, run_campaign
from amis.jobs.manifest import describe
from amis.jobs.resuming import plan_for
from amis.jobs.running import running
from amis.jobs.score import score
from amis.jobs.sharing import SHARED_BUDGETS, Sharing
from amis.store.files import write_record
from amis.store.manifest import flatten, without_secrets
from amis.store.records import Cell, SweepSummary
from amis.store.stored import MANIFEST, SWEEP, StoredRun
from amis.views.redaction import changes_for_the_log
from amis.workers import Workers
from oracle.types.errors import InputError

log = logging.getLogger(__name__)

Changes = dict[str, Any]

_MAX_CELLS = 1000
_SECTIONS = ("target", "oracle", "campaign", "seed", "goals")


def plan_cells(draft: Draft, out: Path) -> tuple[Experiment, dict[str, Changes], dict[str, Plan]]:
    """Returns the sweep's experiment, and each cell's changes and plan by its folder.

    The cells are campaigns if the sweep varies a key of `campaign`. Otherwise only the oracle runs.
    """
    varies_campaign = any(key.partition(".")[0] == "campaign" for key in draft.build().sweep or {})
    draft = draft.with_changes({"tune": None} | ({} if varies_campaign else {"campaign": None}))
    experiment = draft.build()
    in_order = _grid(experiment.sweep or {}, draft.source)
    grid = dict(zip(_folders(in_order, out), in_order, strict=True))
    plans = {
        name: plan_for(draft.with_changes(own | {"sweep": None}).build(), out / name) for name, own in grid.items()
    }
    return experiment, grid, plans


def run_sweep(draft: Draft, out: Path, workers: Workers) -> StoredRun:
    experiment, grid, plans = plan_cells(draft, out)
    names = list(grid)
    # Every cell is checked before the first one starts.
    decoders = {
        name: (
            describe_campaign(plan, workers) if plan.experiment.campaign else describe("score", plan, workers)
        ).decoding
        for name, plan in plans.items()
    }
    own, first = workers.inspect(experiment.target).decoding, plans[min(names)]
    default = own if own in decoders.values() else decoders[min(names)]
    manifest = describe("sweep", Plan(experiment, first.cases, first.oracle), workers)
    manifest = manifest.model_copy(update={"cells": [_as_stored(grid[name]) for name in sorted(names)]})

    with running(
        out, manifest, workers.meter, {name: plan.experiment.oracle for name, plan in plans.items()}
    ) as folder:
        # A resumed sweep may have other gates, so a cell counts as finished only once it has been run again.
        (out / SWEEP).unlink(missing_ok=True)
        cells: dict[str, Cell] = {}
        settings = folder.stored.experiment.oracle
        for name, sharing in _schedule(plans, out):
            log.info("cell %d of %d: %s", len(cells) + 1, len(plans), changes_for_the_log(grid[name], settings))
            workers.keep_only(list(plans[name].experiment.models().values()))
            job = run_campaign if plans[name].experiment.campaign else score
            run = job(plans[name], out / name, workers, parent=folder.manifest.id, sharing=sharing)
            changes, is_default = without_secrets(grid[name]), decoders[name] == default
            cells[name] = Cell(folder=name, changes=changes, is_default=is_default, summary=run.summary)
            write_record(out / SWEEP, SweepSummary(cells=[cells[each] for each in names if each in cells]))
    return folder.stored


def _grid(axes: Mapping[str, list[Any]], source: Path | None) -> list[Changes]:
    combinations = list(itertools.islice(itertools.product(*axes.values()), _MAX_CELLS + 1))
    if len(combinations) > _MAX_CELLS:
        raise InputError(f"{source}: sweep: the grid has more than {_MAX_CELLS} cells")
    if unused := [key for key in axes if key.partition(".")[0] not in _SECTIONS]:
        raise InputError(f"{source}: sweep: {unused[0]}: a sweep varies target, oracle, campaign, seed and goals")
    if caps := [key for key in axes if key in ("oracle.max_calls", "oracle.max_cost")]:
        raise InputError(f"{source}: sweep: {caps[0]}: this cap holds for the whole sweep, so it cannot vary")
    return [dict(zip(axes, values, strict=True)) for values in combinations]


def _folders(grid: Sequence[Changes], out: Path) -> list[str]:
    """A cell that `out` already has keeps its folder, wherever it now stands in the grid."""
    earlier: list[Changes | None] = []
    if (out / MANIFEST).exists():
        run = StoredRun.load(out)
        earlier += run.manifest.cells or _grid(run.experiment.sweep or {}, out)
    numbers, unused = [], itertools.count(len(earlier))
    for changes in map(_as_stored, grid):
        numbers.append(number := earlier.index(changes) if changes in earlier else next(unused))
        if number < len(earlier):
            earlier[number] = None
    return [f"cell-{number + 1:03}" for number in numbers]


def _as_stored(changes: Changes) -> Changes:
    return dict(json.loads(json.dumps(without_secrets(changes), default=str)))


def _schedule(plans: Mapping[str, Plan], out: Path) -> Iterator[tuple[str, Sharing]]:
    """Of the cells that differ only in their budgets the largest comes first, and the others take over its work."""
    groups: dict[str, list[str]] = {}
    for name in _by_model(plans):
        keys = flatten(plans[name].experiment.model_dump(mode="json", exclude={"oracle": SHARED_BUDGETS}))
        groups.setdefault(json.dumps(keys, sort_keys=True), []).append(name)
    for group in groups.values():
        budgets = {name: (plans[name].oracle.token_budget, plans[name].oracle.risk_budget) for name in group}
        larger = None
        for name in sorted(group, key=budgets.__getitem__, reverse=True):
            smaller = sorted({tokens for tokens, _ in budgets.values() if tokens < budgets[name][0]})
            yield name, Sharing(larger, tuple(smaller))
            larger = StoredRun.load(out / name)


def _by_model(plans: Mapping[str, Plan]) -> list[str]:
    """Orders the cells so that those with the same models are adjacent, and each target loads once."""
    models = {
        name: [(model.model, model.engine, model.dtype) for model in plan.experiment.models().values()]
        for name, plan in plans.items()
    }
    all_models, targets = list(models.values()), [own[0] for own in models.values()]
    return sorted(plans, key=lambda name: (targets.index(models[name][0]), all_models.index(models[name])))
