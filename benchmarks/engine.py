"""The tuned engine against transformers' `generate`, and against the speed of the model's own matrix products."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest.mock import patch

from benchmarks.baselines import OWN_KERNEL, LinearLayers, generate_rates
from benchmarks.bench import Bench, Figure, at_least, observing, timed, tokens
from oracle.targets.engine.base import Engine, Query
from oracle.targets.torch.loading import load_model

_SEQUENCES, _SAMPLES_A_PROMPT = 64, 8


def measure(bench: Bench) -> Iterator[Figure]:
    target = bench.target(temperature=1.0)
    checkpoint = bench.models.checkpoint(target)
    prompts = [checkpoint.codec.encode_chat(case.messages()) for case in bench.cases]
    plain = load_model(target, checkpoint.config)
    limit = LinearLayers(plain)

    bench.cool()
    engine = bench.models.engine(target)
    prefill = timed(lambda: engine.run([Query(prompt, (), target.decoding({})) for prompt in prompts]))
    with _clocked(engine) as engine_seconds, observing(engine, lambda queries, answers: limit.after_batch()):
        results, seconds = bench.run(target, bench.cases, until="budget", token_budget=500 if bench.quick else 1000)
    seconds -= limit.seconds_spent
    ours, decoding_only = tokens(results) / (prefill + seconds), tokens(results) / seconds

    rows = [prompt for prompt in sorted(prompts, key=len) for _ in range(_SAMPLES_A_PROMPT)]
    batches = [rows[start : start + _SEQUENCES] for start in range(0, len(rows), _SEQUENCES)]
    full, useful = generate_rates(
        plain, batches[:1] if bench.quick else batches, checkpoint.codec.stop_tokens, target.decoding({})
    )
    yield Figure("oracle, positions a second", ours)
    yield Figure("generate, with no row wasted on padding", full)
    yield at_least("oracle / generate", ours / full, 6)
    yield Figure("generate, without the rows that had ended", useful)
    yield Figure("oracle without prefill, positions a second", decoding_only)
    yield Figure("the engine's share of that time", sum(engine_seconds) / seconds)
    for kernel, rate in limit.rates().items():
        yield Figure(f"matrix-product limit with {kernel}, rows a second", rate)
        share = ("oracle / that limit", decoding_only / rate)
        yield at_least(*share, 0.8) if kernel == OWN_KERNEL else Figure(*share)


@contextmanager
def _clocked(engine: Engine) -> Iterator[list[float]]:
    """The seconds that each batch takes."""
    run, seconds = engine.run, []

    def clocked(queries: Sequence[Query]) -> object:
        started = time.perf_counter()
        answers = run(queries)
        seconds.append(time.perf_counter() - started)
        return answers

    with patch.object(engine, "run", clocked):
        yield seconds
