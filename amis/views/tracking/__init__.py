"""The MLflow view of a run folder. MLflow takes seconds to import and its server can hang, so it runs in a process of
its own, and nothing that this module imports loads it."""

import logging
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from amis.store.stored import StoredRun
from amis.views.tracking.location import Location
from amis.views.tracking.process import Update, tracker
from amis.views.tracking.ui import serve_ui
from oracle.types.errors import InputError, one_line

__all__ = ["prepare_to_track", "serve_ui", "track", "track_meanwhile"]

log = logging.getLogger(__name__)

_BACKSTOP_SECONDS = 300

_warned: set[tuple[Location, Path]] = set()


def prepare_to_track() -> None:
    """Have MLflow imported while the caller loads its models. This writes nothing to a store."""
    with suppress(OSError):  # the first update tells of it
        tracker()


def track(run: StoredRun, status: str, patient: bool = False) -> bool:
    """Bring MLflow up to date with the folder, and say whether that worked. Logs nothing twice and never raises.

    A slow store is given up on, unless the caller is `patient`; one that stops answering always is.
    """
    try:
        cause = _send(run, status, patient).result(None if patient else _BACKSTOP_SECONDS)
    except TimeoutError:
        cause = f"no end after {_BACKSTOP_SECONDS} s"
    _warn_once(Location.current(), run, cause)
    return cause is None


def track_meanwhile(run: StoredRun, status: str) -> None:
    """As `track`, while the caller works on."""
    warn = partial(_warn_once, Location.current(), run)
    _send(run, status, patient=False).add_done_callback(lambda done: warn(done.result()))


def _send(run: StoredRun, status: str, patient: bool) -> Future[str | None]:
    try:
        return tracker().send(Update.of(run, status, patient))
    except (InputError, OSError) as error:
        failed: Future[str | None] = Future()
        failed.set_result(one_line(error))
        return failed


def _warn_once(location: Location, run: StoredRun, cause: str | None) -> None:
    folder = run.folder.parent if run.manifest.parent else run.folder
    if cause and (location, folder) not in _warned:
        _warned.add((location, folder))
        cause = location.without_credentials(cause)[:250]
        log.warning("MLflow at %s was not updated (%s); `amis log %s` does it later", location, cause, folder)
