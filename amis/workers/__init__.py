"""Where models run: in this process, or on Ray."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec

from amis.config.settings import ScoreSettings
from amis.workers.local import Job, LocalWorkers, Workers
from oracle.types.errors import InputError

__all__ = ["Job", "Workers", "open_workers"]


@contextmanager
def open_workers(settings: ScoreSettings) -> Iterator[Workers]:
    if settings.workers is None and settings.ray_address is None:
        with closing(LocalWorkers()) as local:
            yield local
        return
    if not find_spec("ray"):
        raise InputError("workers need the `ray` extra: in the checkout, pip install '.[ray]'")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not settings.ray_address:
        # Ray reads this on import. Despite its name it keeps a local Ray on the loopback address on any system.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from amis.workers.ray_pool import RayWorkers

    with closing(RayWorkers(settings)) as workers:
        yield workers
