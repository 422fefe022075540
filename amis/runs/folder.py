"""The one writer of a run folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from amis.runs.files import DRAFT_SUFFIX, write_lines, write_record
from amis.runs.journal import CallEntry, Journal
from amis.runs.manifest import why_not_resumable
from amis.runs.records import Manifest, Part
from amis.runs.report import write_report
from amis.runs.stored import MANIFEST, SUMMARY, StoredRun, read_manifest
from amis.runs.tracking import track
from oracle.chat.recorded import CallLog
from oracle.errors import InputError
from oracle.result import Greedy, Probability, Result
from oracle.statistics import summarise

log = logging.getLogger(__name__)

_LOCK = ".lock"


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

    def publish(self) -> None:
        """Write every view from the journal. The summary comes last, and only when each case has its result."""
        self.write_results()
        stored = self.stored
        write_report(stored, stored.experiment.oracle.hide_witnesses)
        if "results" in self.journal.parts and not stored.unfinished:
            write_record(self.path / SUMMARY, summarise(stored.results))

    def track(self, status: str) -> None:
        if self.stored.experiment.oracle.tracking:
            track(self.stored, status)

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
def running(path: Path, manifest: Manifest) -> Iterator[RunFolder]:
    """Start the run, or resume the one in `path`. However the work ends, the views show what was finished."""
    if path.exists() and not (path / MANIFEST).exists() and not _is_unused(path):
        raise InputError(f"{path}: this is not a run folder and it is not empty; choose another --out")
    try:
        path.mkdir(parents=True, exist_ok=True)
    except (PermissionError, NotADirectoryError) as error:
        raise InputError(f"{path}: the folder cannot be made: {error.strerror}") from None
    with _locked(path):
        if (path / MANIFEST).exists():
            old = read_manifest(path)
            if cause := why_not_resumable(old, manifest):
                raise InputError(f"{path}: the run there cannot be resumed, as {cause}; choose another --out")
            manifest = manifest.model_copy(update={"id": old.id, "created": old.created, "parent": old.parent})
        log.info("run folder: %s", path)
        (path / SUMMARY).unlink(missing_ok=True)
        write_record(path / MANIFEST, manifest)
        folder = RunFolder(path, manifest)
        try:
            folder.track("RUNNING")
            yield folder
        except BaseException as error:
            with suppress(OSError):  # the first error is the one to tell, and the journal has it all
                folder.write_results()
            folder.track("KILLED" if isinstance(error, KeyboardInterrupt | Abandoned) else "FAILED")
            raise
        folder.publish()
        folder.track("FINISHED")


class Abandoned(Exception):
    """Raised inside a run to end it early on purpose."""


@contextmanager
def amending(path: Path) -> Iterator[RunFolder]:
    """Hold an existing run's folder, to add reviews or write its views again."""
    manifest = read_manifest(path)
    with _locked(path):
        yield RunFolder(path, manifest)


def _is_unused(path: Path) -> bool:
    """Empty, but for what a run that died at its very start leaves."""
    return path.is_dir() and {entry.name for entry in path.iterdir()} <= {_LOCK, MANIFEST + DRAFT_SUFFIX}


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a crash never leaves a stale one."""
    lock = FileLock(path / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{path}: another process is working on this run") from None
    try:
        yield
    finally:
        lock.release()
