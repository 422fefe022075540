"""The tracking process: it imports MLflow at once, then takes updates on its input and answers each on its output."""

import gc
import os
import pickle
import sys
from contextlib import suppress
from importlib import import_module
from queue import SimpleQueue
from threading import Thread

from amis.views.tracking import local_store
from amis.views.tracking.deadline import NoAnswer
from amis.views.tracking.location import Location, quieten_mlflow
from amis.views.tracking.process import Update
from oracle.types.errors import RunError

_unreachable: dict[Location, str] = {}


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints is no answer
    updates: SimpleQueue[bytes] = SimpleQueue()
    Thread(target=_listen, args=(updates,), daemon=True).start()
    with suppress(Exception):  # the first update meets the same error, and tells of it
        _warm_up()
    gc.freeze()
    gc.enable()
    while True:
        pickle.dump(_apply(pickle.loads(updates.get())), answers)
        answers.flush()


def _listen(updates: SimpleQueue[bytes]) -> None:
    """Ends the process when the command has gone, even in the middle of an import or a request."""
    try:
        while True:
            updates.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _warm_up() -> None:
    gc.disable()  # imports make many objects and little garbage
    quieten_mlflow()
    import_module("amis.views.tracking.run")
    if (location := Location.current()).database:
        import_module("mlflow.store.tracking.sqlalchemy_store")
        if location.is_missing:
            local_store.empty_database()


def _apply(update: Update) -> str | None:
    """Why it failed, or None. A store that cannot be opened, or that hangs, is not tried again."""
    os.environ.clear()
    os.environ.update(update.environment)
    os.chdir(update.directory)
    location, store = Location.current(), None
    if location in _unreachable:
        return _unreachable[location]
    try:
        quieten_mlflow()
        from amis.views.tracking.run import log_run
        from amis.views.tracking.store import Store

        local_store.prepare(location)
        store = Store(location, update.patient)
        log_run(store, update.run, update.status)
    except Exception as error:
        # In full, since a credential that was cut in two could not be found and taken out.
        cause = " ".join(str(error).split())
        cause = cause if isinstance(error, RunError) else f"{type(error).__name__}: {cause}"
        if store is None or isinstance(error, NoAnswer):
            _unreachable[location] = cause
        return cause
    return None


if __name__ == "__main__":
    main()
