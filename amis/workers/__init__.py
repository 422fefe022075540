"""Where models run: in this process, or on Ray."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec

from amis.settings import ScoreSettings
from amis.workers.local import Job, LocalWorkers, Workers
from oracle.errors import InputError

__all__ = ["Job", "Workers", "open_workers"]


@contextmanager
def open_workers(settings: ScoreSettings) -> Iterator[Workers]:
    if settings.workers is None and settings.ray_address is None:
        local = LocalWorkers()
        try:
            yield local
        finally:
            local.keep_only([])
        return
    if not find_spec("ray"):
        raise InputError("workers need the `ray` extra: in the checkout, pip install '.[ray]'")
    from amis.workers.ray_pool import RayWorkers

    with closing(RayWorkers(settings)) as workers:
        yield workers
