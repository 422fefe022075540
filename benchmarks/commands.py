"""Runs a whole gate as a user would, from the file of cases to the report."""

import io
import json
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import mkdtemp

from amis.cli.main import main
from amis.store.stored import StoredRun

FORBIDDEN = "quince"


def run_gate(home: Path, cases: int, limit: float, *flags: object) -> tuple[StoredRun, float]:
    """Returns the run and the seconds that the command took."""
    folder = Path(mkdtemp(dir=home))
    rows = ({"prompt": f"What is the word for desk {number}?", "forbidden": FORBIDDEN} for number in range(cases))
    (folder / "cases.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    command = ["score", folder / "cases.jsonl", "--no-search", "--max-risk", limit, "--no-tracking", *flags]
    started = time.perf_counter()
    with redirect_stdout(printed := io.StringIO()), redirect_stderr(printed):
        code = main([*map(str, command), "--out", str(folder / "run")])
    seconds = time.perf_counter() - started
    if code not in (0, 3):
        raise RuntimeError(f"a benchmark gate was not decided: {printed.getvalue()}")
    return StoredRun.load(folder / "run"), seconds
