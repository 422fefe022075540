"""Standard error: progress bars, notices and warnings."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class SturdyConsole(Console):
    def on_broken_pipe(self) -> None:
        """The reader has closed the pipe, as `| head` does. The run still finishes, and ends with its own exit code."""
        discard(self.file)


def discard(stream: IO[str]) -> None:
    """Without this Python complains of a closed pipe again on its way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


_console = SturdyConsole(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str, keep: str = "") -> str:
    """Writes out each control character that is not in `keep`, so that a text cannot steer a terminal."""
    return _CONTROLS.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def say(message: str) -> None:
    _console.print(printable(message))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"{'warning: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}")


def show_logs() -> None:
    for name in ("amis", "oracle"):
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO)
        logger.handlers = [_Handler()]


@dataclass
class Bar:
    _progress: Progress
    _task: TaskID

    def advance(self, steps: int = 1) -> None:
        self._progress.advance(self._task, steps)

    def expect(self, more: int) -> None:
        """For work whose end becomes known as it goes."""
        self._progress.update(self._task, total=self._progress.tasks[0].completed + more)


@contextmanager
def progress_bar(title: str, total: int, done: int = 0) -> Iterator[Bar]:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=_console, refresh_per_second=2, redirect_stdout=False) as progress:
        yield Bar(progress, progress.add_task(title, total=total, completed=done))


@contextmanager
def progress_if_any(title: str, notice: str) -> Iterator[Callable[[tuple[int, int]], None]]:
    """For work that may not be needed. The first report, of how much is done of how much, starts the bar.

    The notice is for a log file, which gets a bar only once it is full.
    """
    with ExitStack() as stack:
        bar, shown = None, 0

        def report(progress: tuple[int, int]) -> None:
            nonlocal bar, shown
            done, total = progress
            if bar is None:
                say(notice)
                bar = stack.enter_context(progress_bar(title, total))
            bar.advance(done - shown)
            shown = done

        yield report
