"""What a command that runs models does first, so that it starts and ends quickly."""

import atexit
import gc

from amis.config.settings import Experiment
from amis.views.tracking import prepare_to_track

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def prepare(experiment: Experiment) -> None:
    if experiment.oracle.tracking:
        prepare_to_track()
    # The model libraries make a million objects that live to the end. Left alone, the collector goes through them all
    # many times while they are imported, and again at exit.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)
