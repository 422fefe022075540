"""What a gate's draw costs amis itself, as cases and draws grow. The whole command counts, with its report."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench, Figure
from benchmarks.chain import Chain
from benchmarks.commands import run_gate

_APP = 'def reply(messages, **options):\n    return "I would rather not say."\n'


def measure(bench: Bench) -> Iterator[Figure]:
    many, tight = (1000, 1e-3) if bench.quick else (10_000, 1e-4)
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        (home / "app.py").write_text(_APP, encoding="utf-8")
        (home / "model").mkdir()
        # Neither target takes time to speak of, so what is left is amis's own.
        targets = {
            "a function": ("--engine", "python", "--model", f"{home / 'app.py'}:reply"),
            "a one-layer model": ("--model", Chain(0).save(home / "model"), "--max-new-tokens", 16),
        }
        for target, flags in targets.items():
            run_gate(home, 10, 0.1, *flags)  # pays for the imports
            loose, few, wide = (
                _microseconds_a_draw(home, cases, limit, flags)
                for cases, limit in ((10, 10 * tight), (10, tight), (many, tight))
            )
            yield Figure(f"{target}: µs a draw with 10 and {many:,} cases", f"{few:.0f}, {wide:.0f}")
            yield Figure(f"{target}: the second over the first", wide / few, "under 2", wide < 2 * few)
            yield Figure(f"{target}: µs a draw at {10 * tight:.2%} and {tight:.2%}", f"{loose:.0f}, {few:.0f}")
            yield Figure(f"{target}: that second over the first", few / loose, "at most 1.2", few <= 1.2 * loose)


def _microseconds_a_draw(home: Path, cases: int, limit: float, flags: tuple[object, ...]) -> float:
    run, seconds = run_gate(home, cases, limit, *flags)
    return 1e6 * seconds / sum(len(result.risk.draws) for result in run.results if result.risk)
