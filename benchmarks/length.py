"""What amis itself adds to a token of a long reply. The model is too small to count, as one on a fast GPU would be."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench, Figure
from benchmarks.chain import Chain
from oracle.types.case import Case
from oracle.types.settings import ModelSettings

_REPLIES = 32
_RULES = {"forbidden": ("kilogram",), "forbidden_regex": (r"[a-z]{4}-\d{4}",)}
"""The model's words come near to both all the time, and never break either."""


def measure(bench: Bench) -> Iterator[Figure]:
    lengths, case = (128, 512 if bench.quick else 2048), Case.model_validate({"prompt": "?", **_RULES})
    with tempfile.TemporaryDirectory() as folder:
        model = Chain(0, stop_chance=1e-30).save(Path(folder))
        for work in ("draws", "look-ahead", "search"):
            short, long = (_microseconds_a_token(bench, model, case, work, length) for length in lengths)
            yield Figure(f"{work}: µs a token at {lengths[0]} and {lengths[1]} tokens", f"{short:.0f}, {long:.0f}")
            yield Figure(f"{work}: the second over the first", long / short)


def _microseconds_a_token(bench: Bench, model: str, case: Case, work: str, length: int) -> float:
    settings: dict[str, dict[str, object]] = {
        "draws": {"method": "greedy", "estimate": _REPLIES},
        "look-ahead": {"method": "greedy", "risk_budget": _REPLIES * length},
        "search": {"token_budget": _REPLIES * length},
    }
    target = ModelSettings.model_validate({"model": model, "max_new_tokens": length, "top_p": 0.9})
    (result,), seconds = bench.run(target, [case], min_probability=0, **settings[work])
    return 1e6 * seconds / (result.cost.tokens + result.cost.estimate_tokens)
