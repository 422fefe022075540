"""A run from its start, or its resumption, to its published views."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from amis.jobs.resuming import CellSettings, resumed_manifest
from amis.store.entries import CapEntry, UsageEntry
from amis.store.files import DRAFT_SUFFIX, write_record
from amis.store.folder import LOCK, PRIVATE, RunFolder, locked, make_private
from amis.store.records import Manifest
from amis.store.stored import MANIFEST, StoredRun
from amis.views.publishing import publishing
from oracle.targets.meter import Meter
from oracle.types.errors import CapReached, InputError

log = logging.getLogger(__name__)


@contextmanager
def running(path: Path, manifest: Manifest, meter: Meter, cells: CellSettings | None = None) -> Iterator[RunFolder]:
    """Starts the run, or resumes the one in `path`. However it ends, its results files hold what was finished.

    A cap ends the outermost run without an error. Its decision then says that it stopped there.
    """
    if path.exists() and not (path / MANIFEST).exists() and not _is_unused(path):
        raise InputError(f"{path}: this is not a run folder and it is not empty; choose another --out")
    try:
        path.mkdir(PRIVATE, parents=True, exist_ok=True)
    except (PermissionError, NotADirectoryError) as error:
        raise InputError(f"{path}: the folder cannot be made: {error.strerror}") from None
    with locked(path):
        if (path / MANIFEST).exists():
            manifest = resumed_manifest(StoredRun.load(path), manifest, cells or {})
        if manifest.parent and StoredRun.load(path.parent).experiment.oracle.hide_witnesses:
            manifest = manifest.with_settings(hide_witnesses=True)
        log.info("run folder: %s", path)
        if manifest.kind not in ("sweep", "align"):
            log.info("decoder: %s", manifest.decoder)
        for note in manifest.notes:
            log.warning("model %s: %s", manifest.model, note)
        write_record(path / MANIFEST, manifest)
        make_private(path)
        folder = RunFolder(path, manifest)
        with publishing(folder, stops=(Pruned, CapReached)), _metered(folder, meter):
            yield folder


@contextmanager
def _metered(folder: RunFolder, meter: Meter) -> Iterator[None]:
    """The caps of a sweep or a study hold for all the runs inside it together."""
    journal, settings = folder.journal, folder.stored.experiment.oracle
    if not folder.manifest.parent:
        meter.limit(settings.max_calls, settings.max_cost, folder.stored.usage.values())
    journal.meter = meter
    try:
        yield
    except CapReached as reached:
        journal.append(CapEntry(key=reached.args[0]))
        if folder.manifest.parent:
            raise
    else:
        if journal.cap_reached:
            journal.append(CapEntry(key=None))
    finally:
        if spent := meter.take():
            with suppress(OSError):  # a full disk has already raised its error
                journal.append(UsageEntry(usage=spent))
        journal.meter = None


class Pruned(Exception):
    """Ends a study's trial early, because it is doing worse than the others."""


def _is_unused(path: Path) -> bool:
    """Whether the folder is empty, apart from the files of a run that was killed as it started."""
    return path.is_dir() and {entry.name for entry in path.iterdir()} <= {LOCK, MANIFEST + DRAFT_SUFFIX}
