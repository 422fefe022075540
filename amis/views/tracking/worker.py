"""The worker process. It reads updates from its input, and answers each with an empty line or the cause of failure."""

import gc
import os
import pickle
import sys
from contextlib import suppress
from importlib import import_module
from queue import SimpleQueue
from threading import Thread

from amis.store.stored import StoredRun
from amis.views.tracking import local_store
from amis.views.tracking.location import Location, configure_mlflow
from amis.views.tracking.updates import Update
from oracle.types.errors import RunError


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1, encoding="utf-8", errors="replace")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that nothing a library prints is taken for an answer
    updates: SimpleQueue[Update] = SimpleQueue()
    Thread(target=_listen, args=(updates,), daemon=True).start()
    gc.disable()  # imports make many objects and little garbage
    with suppress(Exception):  # the first update meets the same error, and reports it
        _warm_up()
    gc.freeze()
    gc.enable()
    failure = ""
    while True:
        update = updates.get()
        if update.wants_answer:
            print(_apply(update), file=answers)
            failure = ""
        elif not failure:  # or a server that hangs would be waited for once for every round
            failure = _apply(update)


def _listen(updates: SimpleQueue[Update]) -> None:
    """End the process when the command has ended, even in the middle of an import or a request."""
    try:
        while True:
            updates.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _warm_up() -> None:
    configure_mlflow()
    import_module("amis.views.tracking.run")
    if (location := Location.current()).database:
        import_module("mlflow.store.tracking.sqlalchemy_store")
        if location.is_missing:
            local_store.empty_database()


def _apply(update: Update) -> str:
    try:
        os.environ.clear()
        os.environ.update(update.environment)
        os.chdir(update.directory)
        configure_mlflow()
        from amis.views.tracking.run import log_run
        from amis.views.tracking.store import Store

        local_store.prepare(location := Location.current())
        log_run(Store(location), StoredRun.load(update.folder), update.status)
    except Exception as error:
        return _describe(error)
    return ""


def _describe(error: BaseException) -> str:
    """The message is not shortened here, since a password that was cut in two could not be found and hidden."""
    first = error
    while first.__context__:
        first = first.__context__
    error = first if isinstance(first, OSError) else error  # MLflow wraps "timed out" in several long messages
    message = " ".join(str(error).split())
    return message if isinstance(error, RunError) else f"{type(error).__name__}: {message}"


if __name__ == "__main__":
    main()
