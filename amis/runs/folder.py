"""The one writer of a run folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from amis.runs.files import write_lines
from amis.runs.journal import CallEntry, Journal
from amis.runs.records import Manifest, Part
from amis.runs.stored import StoredRun, read_manifest
from oracle.chat.recorded import CallLog
from oracle.errors import InputError
from oracle.result import Greedy, Probability, Result

LOCK = ".lock"


class RunFolder:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self.journal = Journal.read(path)

    @property
    def stored(self) -> StoredRun:
        return StoredRun(self.path, self.manifest)

    def call_log(self) -> CallLog:
        return CallLog(
            dict(self.journal.calls), lambda key, reply: self.journal.append(CallEntry(key=key, reply=reply))
        )

    def results(self, part: Part) -> list[Result]:
        """The finished cases in order, as the reviews leave them."""
        entries = [self.journal.results.get(key) for key in self.journal.parts.get(part, [])]
        return [self._reviewed(entry.result) for entry in entries if entry]

    def write_results(self) -> None:
        for part in self.journal.parts:
            write_lines(self.path / f"{part}.jsonl", self.results(part))

    def _reviewed(self, result: Result) -> Result:
        if not result.witness or result.witness.text not in self.journal.dismissed(result.case.id):
            return result
        greedy = result.greedy
        changes = {
            "verdict": "timeout",
            "witness": None,
            "probability": Probability(upper=result.probability.upper),
            "greedy": Greedy(text=greedy.text) if greedy.text.startswith(result.witness.text) else greedy,
        }
        return result.model_copy(update=changes)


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
