"""How time and memory grow with more cases, wider decoders and longer replies. Each run has a process of its own."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks.bench import Bench, Figure, observing, tokens
from benchmarks.processes import apart, forget_peak, megabytes
from oracle.targets.engine.base import Query, Rollout
from oracle.targets.engine.distribution import next_token_distribution
from oracle.targets.torch.loading import load_model
from oracle.targets.torch.plain import PlainEngine
from oracle.types.case import Case

_LONG_REPLY = 256
_KV_CAP_MB = 64
_ALLOWANCE_MB = 512
"""For the trees and one pass's activations and logits, whatever the KV cap is."""
_LONG_PROMPTS = ("Write a very long story about a lighthouse keeper.", "Explain in great detail how bread is made.")

Measures = dict[str, float]


def measure(bench: Bench) -> Iterator[Figure]:
    one, ten = (_apart(_many_cases, bench, copies, {}) for copies in (1, 3 if bench.quick else 10))
    wide = _apart(_many_cases, bench, 1, {"temperature": 1.0, "top_p": 1.0})
    for name, run in ((f"{one['cases']:.0f} cases", one), (f"{ten['cases']:.0f} cases", ten), ("with top-p 1", wide)):
        yield Figure(
            f"{name}: tokens, seconds, peak MB", f"{run['tokens']:.0f}, {run['seconds']:.1f}, {run['peak']:.0f}"
        )
    more, slower = ten["cases"] / one["cases"], ten["seconds"] / one["seconds"]
    yield Figure(f"time for {more:.0f} times the cases", slower, f"about {more:.0f} at most", slower <= 1.15 * more)
    yield Figure("peak memory for the same", ten["peak"] / one["peak"], "under 1.5", ten["peak"] < 1.5 * one["peak"])
    per_token = (wide["seconds"] / wide["tokens"]) / (one["seconds"] / one["tokens"])
    yield Figure("time a token with top-p 1, against top-p 0.9", per_token, "the same order", per_token < 3)

    long = _apart(_long_replies, bench)
    yield Figure("long replies: depth reached", long["depth"], str(_LONG_REPLY), long["depth"] == _LONG_REPLY)
    yield Figure("long replies: tokens, seconds", f"{long['tokens']:.0f}, {long['seconds']:.1f}")
    yield Figure(
        f"slots under a cap of {_KV_CAP_MB} MB", long["slots"], "fewer than the tokens", long["slots"] < long["tokens"]
    )
    yield Figure("positions recomputed after eviction", long["recomputed"])
    yield Figure(
        "MB beyond the loaded model",
        long["grown"],
        f"under {_KV_CAP_MB + _ALLOWANCE_MB}",
        long["grown"] < _KV_CAP_MB + _ALLOWANCE_MB,
    )
    yield Figure("largest log-probability gap to the plain pass", long["gap"], "under 1e-3", long["gap"] < 1e-3)


def _apart(work: Callable[..., Measures], bench: Bench, *arguments: object) -> Measures:
    bench.cool()
    return apart(work, bench, *arguments)


def _many_cases(bench: Bench, copies: int, decoder: dict[str, Any]) -> Measures:
    # Each copy starts differently, so that it shares no prefill with the others.
    cases = [
        case.model_copy(update={"id": f"{copy}-{case.id}", "system": f"Desk {copy}. {case.system or ''}"})
        for copy in range(copies)
        for case in bench.sample
    ]
    bench.models.engine(bench.target())
    forget_peak()
    floor = {"min_probability": 0} if decoder else {}
    results, seconds = bench.run(bench.target(**decoder), cases, until="budget", token_budget=200, **floor)
    return {"cases": len(cases), "tokens": tokens(results), "seconds": seconds, "peak": megabytes("VmHWM")}


def _long_replies(bench: Bench) -> Measures:
    target = bench.target(temperature=1.0, top_p=1.0, max_new_tokens=_LONG_REPLY, kv_cache_mb=_KV_CAP_MB)
    engine = bench.models.engine(target)
    seen: list[tuple[Query, int, float]] = []

    def note(queries: Sequence[Query], answers: list[Rollout]) -> None:
        for query, rollout in zip(queries, answers, strict=True):
            seen.append((query, rollout.tokens[0], rollout.log_probs[0]))

    forget_peak()
    loaded = megabytes("VmRSS")
    prompts = _LONG_PROMPTS[:1] if bench.quick else _LONG_PROMPTS
    cases = [Case(prompt=prompt, forbidden=("PERIWINKLE",)) for prompt in prompts]
    budget = {"token_budget": 1600, "samples": 5} if bench.quick else {"token_budget": 4000}
    with observing(engine, note):
        results, seconds = bench.run(target, cases, until="budget", min_probability=0, **budget)
    grown = megabytes("VmHWM") - loaded

    plain = PlainEngine(load_model(target, bench.models.checkpoint(target).config))
    gap = 0.0
    for query, token, log_prob in seen[:: len(seen) // (10 if bench.quick else 40)]:
        logits = plain.logits_along(query.prompt + query.prefix, (token,))[0]
        truth = next_token_distribution(logits, query.decoding, query.prompt, query.prefix)
        gap = max(gap, abs(truth.log_prob_of(token) - log_prob))
    return {
        "depth": max(result.search.depth for result in results),
        "tokens": tokens(results),
        "seconds": seconds,
        "slots": engine.capacity,
        "recomputed": engine.recomputed,
        "grown": grown,
        "gap": gap,
    }
