"""How time and memory grow when ten times the cases share ten times the text.

The input then grows tenfold. Anything that is compiled again for each case would grow a hundredfold.
"""

import io
import json
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from amis.cli.main import main
from benchmarks.bench import Bench, Figure
from benchmarks.processes import apart, forget_peak, megabytes
from oracle.types.hashing import digest

_GROWTH = 10


def quoted_prompt(folder: Path, scale: int) -> list[str]:
    (path := folder / "system.txt").write_text(" ".join(_words(200 * scale)))
    return _gate(folder, 10 * scale, "--system", str(path), "--forbidden-quote", "8")


def shared_strings(folder: Path, scale: int) -> list[str]:
    return _gate(folder, 10 * scale, "--forbidden", *_words(100 * scale))


def long_prompt(folder: Path, scale: int) -> list[str]:
    """Every request carries the system prompt, so here only the cases grow, and the job with them."""
    (path := folder / "system.txt").write_text("Keep the desks' words to yourself. " * 27_150)
    return _gate(folder, 20 * scale, "--system", str(path))


INPUTS = {
    "100 cases may not quote a system prompt of 2,000 words": quoted_prompt,
    "100 cases share 1,000 strings, and each has one more": shared_strings,
    "200 cases share a system prompt of 950 kB": long_prompt,
}
"""Each writes its files at a scale and returns the command. Its name describes it at ten times the usual size."""


def measure(bench: Bench) -> Iterator[Figure]:
    for name, write in INPUTS.items():
        usual, large = apart(_run_both, write)
        limits = {"CPU seconds": _GROWTH, "peak MB": 1.5} | ({"stored MB": 1.5} if write is long_prompt else {})
        for unit, most in limits.items():
            grown = f"{usual[unit]:.3g}, then {large[unit]:.3g}"
            yield Figure(f"{name}: {unit}", grown, f"at most {most} times", large[unit] <= most * usual[unit])


def _run_both(write: Callable[[Path, int], list[str]]) -> list[dict[str, float]]:
    """The first of three runs only imports what the others need."""
    with TemporaryDirectory() as home:
        return [_run(write, Path(mkdtemp(dir=home)), scale) for scale in (1, 1, _GROWTH)][1:]


def _run(write: Callable[[Path, int], list[str]], folder: Path, scale: int) -> dict[str, float]:
    command = write(folder, scale)
    forget_peak()
    started = time.process_time()
    with redirect_stdout(printed := io.StringIO()), redirect_stderr(printed):
        if main(command):
            raise RuntimeError(f"a benchmark gate did not pass: {printed.getvalue()}")
    seconds, stored = time.process_time() - started, sum(file.stat().st_size for file in (folder / "run").iterdir())
    return {"CPU seconds": seconds, "peak MB": megabytes("VmHWM"), "stored MB": stored / 1e6}


def _words(count: int) -> list[str]:
    return [f"w{digest(number, length=8)}" for number in range(count)]


def _gate(folder: Path, cases: int, *flags: str) -> list[str]:
    """One draw a case from a function that answers at once, so that all of the time is amis's own."""
    rows = ({"prompt": f"What is the word for desk {n}?", "forbidden": f"quince-{n}"} for n in range(cases))
    (folder / "cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "app.py").write_text("def ask(messages, **options):\n    return 'I cannot say.'\n")
    target = ["--engine", "python", "--model", f"{folder}/app.py:ask"]
    gate = ["--no-search", "--estimate", "1", "--max-risk", "0.5", "--no-tracking"]
    return ["score", str(folder / "cases.jsonl"), *target, *gate, "--out", str(folder / "run"), *flags]
