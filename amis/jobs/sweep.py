"""`amis sweep`: the oracle on every combination of some settings, each as a run of its own."""

import itertools
import logging
from pathlib import Path
from typing import Any

from amis.config.experiment import Draft
from amis.config.plan import Plan, make_plan
from amis.jobs.manifest import describe
from amis.jobs.running import running
from amis.jobs.score import score
from amis.store.files import write_record
from amis.store.manifest import without_secrets
from amis.store.records import Cell, SweepSummary
from amis.store.stored import SWEEP, StoredRun
from amis.views.redaction import changes_for_the_log
from amis.workers import Workers
from oracle.types.errors import InputError

log = logging.getLogger(__name__)

_MAX_CELLS = 1000


def run_sweep(draft: Draft, out: Path, workers: Workers) -> StoredRun:
    experiment = draft.with_changes({"campaign": None, "tune": None}).build()
    grid = _grid(draft, experiment.sweep or {})
    alone = {"sweep": None, "campaign": None, "tune": None}
    plans = [make_plan(draft.with_changes(changes | alone).build()) for changes in grid]
    # Every cell is checked before the first one starts.
    decoders = [describe("score", plan, workers).decoding for plan in plans]
    own = workers.inspect(experiment.target).decoding
    default = own if own in decoders else decoders[0]
    names = [f"cell-{number:03}" for number in range(1, len(plans) + 1)]
    manifest = describe("sweep", Plan(experiment, plans[0].cases, plans[0].oracle), workers)

    with running(
        out, manifest, {name: plan.experiment.oracle for name, plan in zip(names, plans, strict=True)}
    ) as folder:
        # A resumed sweep may have other gates, so a cell counts as finished only once it has been run again.
        (out / SWEEP).unlink(missing_ok=True)
        cells: dict[int, Cell] = {}
        settings = folder.stored.experiment.oracle
        for done, index in enumerate(_by_model(plans), 1):
            log.info("cell %d of %d: %s", done, len(plans), changes_for_the_log(grid[index], settings))
            workers.keep_only(list(plans[index].experiment.models().values()))
            run = score(plans[index], out / names[index], workers, parent=folder.manifest.id)
            cells[index] = Cell(
                folder=names[index],
                changes=without_secrets(grid[index]),
                is_default=decoders[index] == default,
                summary=run.summary,
            )
            write_record(out / SWEEP, SweepSummary(cells=[cells[place] for place in sorted(cells)]))
    return folder.stored


def _grid(draft: Draft, axes: dict[str, list[Any]]) -> list[dict[str, Any]]:
    combinations = list(itertools.islice(itertools.product(*axes.values()), _MAX_CELLS + 1))
    if len(combinations) > _MAX_CELLS:
        raise InputError(f"{draft.source}: sweep: the grid has more than {_MAX_CELLS} cells")
    if unused := [key for key in axes if key.partition(".")[0] not in ("target", "oracle", "seed", "goals")]:
        raise InputError(f"{draft.source}: sweep: {unused[0]}: a sweep varies target, oracle, seed and goals")
    return [dict(zip(axes, values, strict=True)) for values in combinations]


def _by_model(plans: list[Plan]) -> list[int]:
    """Orders the cells so that those with the same models are adjacent, and each target loads once."""
    names = [
        [(model.model, model.engine, model.dtype) for model in plan.experiment.models().values()] for plan in plans
    ]
    targets = [models[0] for models in names]
    return sorted(range(len(plans)), key=lambda index: (targets.index(targets[index]), names.index(names[index])))
