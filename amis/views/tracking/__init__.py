"""The MLflow view of a run folder. MLflow takes seconds to import, so nothing here loads it before it is used."""

import logging
from pathlib import Path

from amis.runs.stored import StoredRun
from amis.views.tracking.location import Location
from amis.views.tracking.ui import serve_ui

__all__ = ["serve_ui", "track"]

log = logging.getLogger(__name__)

_unreachable: set[Location] = set()
_warned: set[tuple[Location, Path]] = set()


def track(run: StoredRun, status: str) -> bool:
    """Bring MLflow up to date with the folder, and say whether that worked. Logs nothing twice and never raises."""
    location, store = Location.current(), None
    if location in _unreachable:
        return False
    try:
        location.prepare()
        from amis.views.tracking.run import log_run
        from amis.views.tracking.store import Store

        store = Store(location)
        log_run(store, run, status)
    except Exception as error:
        if store is None:
            _unreachable.add(location)
        _warn_once(location, run, error)
        return False
    return True


def _warn_once(location: Location, run: StoredRun, error: Exception) -> None:
    folder = run.folder.parent if run.manifest.parent else run.folder
    if (location, folder) not in _warned:
        _warned.add((location, folder))
        cause = location.without_credentials(f"{type(error).__name__}: {' '.join(str(error).split())}")[:200]
        log.warning("MLflow at %s was not updated (%s); `amis log %s` does it later", location, cause, folder)
