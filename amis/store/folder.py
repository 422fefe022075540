"""The one writer of a run folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from amis.store.files import write_lines, write_record
from amis.store.journal import CallEntry, Journal
from amis.store.records import Manifest
from amis.store.stored import MANIFEST, StoredRun, read_manifest
from oracle.targets.recorded import CallLog
from oracle.types.errors import InputError

LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self.journal = Journal.read(path)

    @property
    def stored(self) -> StoredRun:
        return StoredRun(self.path, self.manifest, self.journal)

    def call_log(self, with_failures: bool = False) -> CallLog:
        """A campaign keeps its failed calls so that it replays exactly; the oracle tries them again."""
        known = {key: reply for key, reply in self.journal.calls.items() if with_failures or reply.outcome != "failed"}
        return CallLog(known, lambda key, reply: self.journal.append(CallEntry(key=key, reply=reply)))

    def keep_witnesses_hidden(self) -> None:
        """So that a later review, which writes the views again, does not bring them back."""
        settings = self.manifest.settings | {"oracle": self.manifest.settings["oracle"] | {"hide_witnesses": True}}
        self.manifest = self.manifest.model_copy(update={"settings": settings})
        write_record(self.path / MANIFEST, self.manifest)

    def write_results(self) -> None:
        parts = self.stored.parts
        for part in self.journal.parts:
            write_lines(self.path / f"{part}.jsonl", parts.get(part, []))


@contextmanager
def amending(path: Path) -> Iterator[RunFolder]:
    """Hold an existing run's folder, to add reviews or write its views again."""
    manifest = read_manifest(path)
    with locked(path):
        yield RunFolder(path, manifest)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a crash never leaves a stale one."""
    lock = FileLock(path / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{path}: another process is working on this run") from None
    try:
        yield
    finally:
        lock.release()
