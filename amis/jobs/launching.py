"""Starts a job with its workers and its folder, for the commands and for Python alike."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from amis.config.experiment import Draft
from amis.jobs.campaign.run import run_campaign
from amis.jobs.resuming import plan_for
from amis.jobs.score import score
from amis.store.folder import PRIVATE
from amis.store.stored import StoredRun
from amis.views.tracking import prepare_to_track
from amis.workers import Workers, open_workers

Job = Callable[[Draft, Path, Workers], StoredRun]


def score_or_campaign(draft: Draft, out: Path, workers: Workers) -> StoredRun:
    plan = plan_for(draft.build(), out)
    return (run_campaign if plan.experiment.campaign else score)(plan, out, workers)


def launch(job: Job, draft: Draft, out: Path | None) -> StoredRun:
    experiment = draft.build()
    if experiment.oracle.tracking:
        prepare_to_track()
    with open_workers(experiment.oracle) as workers, _folder(out, experiment.name) as folder:
        return job(draft, folder, workers)


@contextmanager
def _folder(out: Path | None, name: str) -> Iterator[Path]:
    """Gives `--out`, or a new folder under runs/. It is made at once, as several runs can start in one second."""
    if out:
        yield out
        return
    name = re.sub(r"[^\w.-]+", "-", name).strip(".-")[:60] + f"-{datetime.now():%Y%m%d-%H%M%S}"
    is_first = not Path("runs").exists()
    for number in count(1):
        with suppress(FileExistsError):
            (path := Path("runs", name if number == 1 else f"{name}-{number}")).mkdir(PRIVATE, parents=True)
            break
    try:
        yield path
    finally:
        with suppress(OSError):  # this removes only an empty folder, which a refused run leaves
            path.rmdir()
            if is_first:
                path.parent.rmdir()
