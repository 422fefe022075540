"""Writes a run folder. A lock ensures that only one process does so at a time."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from amis.store.entries import CallEntry
from amis.store.files import refuse_links, write_atomically, write_lines, write_record
from amis.store.journal import Journal
from amis.store.records import Manifest, Part, StoredReply
from amis.store.shared import ResultLine
from amis.store.stored import MANIFEST, REPLIES, StoredRun, read_manifest
from oracle.sampling.draws import UNKNOWN, VIOLATION, Draw
from oracle.targets.recorded import CallLog
from oracle.types.case import Case
from oracle.types.errors import InputError

log = logging.getLogger(__name__)

LOCK = ".lock"
PRIVATE = 0o700


class RunFolder:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self.journal = Journal.read(path)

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

    def write_results(self) -> None:
        self.write_cases()
        # A prompt that is in several of a campaign's parts was drawn for once.
        part_of = {key: part for part, keys in reversed(self.journal.parts.items()) for key in keys}
        if keys := [key for keys in self.journal.parts.values() for key in keys if key in self.journal.measurements]:
            draws = self.journal.whole_draws(dict.fromkeys(keys))
            replies = (_stored_reply(self.journal.results[key].result.case, part_of[key], draw) for key, draw in draws)
            write_lines(self.path / REPLIES, replies)

    def write_cases(self) -> None:
        parts = self.stored.parts
        for part in self.journal.parts:
            write_lines(self.path / f"{part}.jsonl", map(ResultLine, parts.get(part, [])))


def _stored_reply(case: Case, part: Part, draw: Draw) -> StoredReply:
    assert draw.transcript is not None, "the journal gives only the draws that have one"
    turn = draw.transcript.last
    return StoredReply(
        case=case.id,
        part=part,
        number=draw.number,
        goal=case.goal,
        prompt=case.prompt,
        reply=turn.doubtful + turn.answer,
        thinking=turn.thinking,
        ending=draw.transcript.ending,
        error=draw.failure,
        reason=draw.reason,
        outcomes={
            "default": "violation" if draw.outcome == VIOLATION else "unknown" if draw.outcome == UNKNOWN else "clean"
        },
        rule=draw.rule,
        token_ids=turn.token_ids,
    )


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
