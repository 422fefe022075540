"""Writes a run folder. A lock ensures that only one process does so at a time."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from amis.store.entries import CallEntry, LabelEntry, ReviewEntry
from amis.store.files import refuse_links, write_atomically, write_lines, write_record
from amis.store.journal import Journal
from amis.store.records import Manifest
from amis.store.replies import REPLIES, new_labels, stored_replies
from amis.store.shared import ResultLine
from amis.store.stored import MANIFEST, StoredRun, read_manifest
from oracle.targets.recorded import CallLog
from oracle.types.errors import InputError

log = logging.getLogger(__name__)

LOCK = ".lock"
PRIVATE = 0o700


class RunFolder:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self.journal = Journal.read(path)
        self.take_labels()

    @property
    def stored(self) -> StoredRun:
        return StoredRun(self.path, self.manifest, self.journal)

    def call_log(self, with_failures: bool = False) -> CallLog:
        """A campaign asks for its failed calls too, so that it replays exactly. The oracle makes those again."""
        known = {key: each for key, each in self.journal.calls.items() if with_failures or each.ending != "failed"}
        return CallLog(known, lambda key, transcript: self.journal.append(CallEntry(key=key, transcript=transcript)))

    def amend_settings(self, **oracle_keys: object) -> None:
        """Stores these keys of `oracle` in `run.json`, so that later commands go by them too."""
        self.manifest = self.manifest.with_settings(**oracle_keys)
        write_record(self.path / MANIFEST, self.manifest)

    def take_labels(self) -> None:
        """Journals what a person has written into `replies.jsonl`, before that file is written again."""
        if labels := new_labels(self.journal, self.stored.oracle_settings):
            self.journal.append(*labels)

    def review(self, *entries: ReviewEntry | LabelEntry) -> None:
        """The file is written at once, since an old label in it would later be taken for a person's change."""
        self.take_labels()
        self.journal.append(*entries)
        self.write_replies()

    def write_results(self) -> None:
        self.take_labels()
        self.write_cases()
        self.write_replies()

    def write_replies(self) -> None:
        if self.journal.measurements:
            write_lines(self.path / REPLIES, stored_replies(self.journal))

    def write_cases(self) -> None:
        parts = self.stored.parts
        for part in self.journal.parts:
            write_lines(self.path / f"{part}.jsonl", map(ResultLine, parts.get(part, [])))


def make_private(path: Path) -> None:
    """Keeps other users and git out of a run folder. It does so once, so that the owner can share it afterwards."""
    if (path / ".gitignore").exists():
        return
    try:
        path.chmod(PRIVATE)
    except OSError as error:  # as on a mounted volume that belongs to another user
        log.warning("%s: it will hold secrets, and cannot be made private: %s", path, error.strerror)
    write_atomically(path / ".gitignore", "# A run folder holds prompts, replies and forbidden strings.\n*\n")


@contextmanager
def amending(path: Path) -> Iterator[RunFolder]:
    """Locks an existing run's folder, to add reviews or write its views again."""
    manifest = read_manifest(path)
    with locked(path):
        yield RunFolder(path, manifest)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a crash never leaves a stale one."""
    refuse_links(path)
    try:
        lock = FileLock(path / LOCK, timeout=0).acquire()
    except Timeout:
        raise InputError(f"{path}: another process is working on this run") from None
    with lock:
        yield
