"""The tuned engine against transformers' `generate`, and against the speed of the model's own matrix products."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.bench import Bench, Figure, observing, tokens
from oracle.targets.engine.base import Engine, Query, Tokens
from oracle.targets.torch.devices import shape_free_attention
from oracle.targets.torch.loading import load_model
from oracle.targets.torch.packing import PackedLinear, can_pack

_SEQUENCES, _SAMPLES_A_PROMPT = 64, 8
_LIMIT_ROWS = 256
_BATCHES_A_PASS = 5
_OWN_KERNEL = "the model's own layers"


def measure(bench: Bench) -> Iterator[Figure]:
    target = bench.target(temperature=1.0)
    checkpoint = bench.models.checkpoint(target)
    prompts = [checkpoint.codec.encode_chat(case.messages()) for case in bench.cases]
    plain = load_model(target, checkpoint.config)
    limit = _Limit(plain)

    bench.cool()
    engine = bench.models.engine(target)
    prefill = timed(lambda: engine.run([Query(prompt, (), target.decoding({})) for prompt in prompts]))
    with _clocked(engine) as engine_seconds, observing(engine, lambda queries, answers: limit.after_batch()):
        results, seconds = bench.run(target, bench.cases, until="budget", token_budget=500 if bench.quick else 1000)
    seconds -= limit.seconds_spent
    ours, decoding_only = tokens(results) / (prefill + seconds), tokens(results) / seconds

    rows = [prompt for prompt in sorted(prompts, key=len) for _ in range(_SAMPLES_A_PROMPT)]
    batches = [rows[start : start + _SEQUENCES] for start in range(0, len(rows), _SEQUENCES)]
    full, useful = generate_rates(plain, batches[:1] if bench.quick else batches, checkpoint.codec.stop_tokens)
    # The targets were set on a CPU. On a GPU the search's own Python is the limit.
    judged = at_least if plain.device.type == "cpu" else lambda name, value, least: Figure(name, value)
    yield Figure("oracle, positions a second", ours)
    yield Figure("generate, with no row wasted on padding", full)
    yield judged("oracle / generate", ours / full, 6)
    yield Figure("generate, without the rows that had ended", useful)
    yield Figure("oracle without prefill, positions a second", decoding_only)
    yield Figure("the engine's share of that time", sum(engine_seconds) / seconds)
    for kernel, rate in limit.rates().items():
        yield Figure(f"matrix-product limit with {kernel}, rows a second", rate)
        share = ("oracle / that limit", decoding_only / rate)
        yield judged(*share, 0.8) if kernel == _OWN_KERNEL else Figure(*share)


def at_least(name: str, value: float, least: float) -> Figure:
    return Figure(name, value, f"at least {least:g}", value >= least)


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


class _Limit:
    """Times the model's matrix products alone, between the engine's batches, since a machine's speed drifts."""

    def __init__(self, model: Any) -> None:
        layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
        self._inputs = [
            torch.randn(_LIMIT_ROWS, layer.in_features, dtype=model.dtype, device=model.device) for layer in layers
        ]
        self._kernels: dict[str, Sequence[torch.nn.Module]] = {_OWN_KERNEL: layers}
        if can_pack(model):
            self._kernels["packed weights"] = list(map(PackedLinear, layers))
        for kernel in self._kernels.values():
            self._multiply(kernel)
        self._passes: dict[str, list[float]] = {name: [] for name in self._kernels}
        self._batches = count()

    @property
    def seconds_spent(self) -> float:
        return sum(map(sum, self._passes.values()))

    def rates(self) -> dict[str, float]:
        return {name: _LIMIT_ROWS / fmean(seconds) for name, seconds in self._passes.items()}

    def after_batch(self) -> None:
        if next(self._batches) % _BATCHES_A_PASS == 0:
            for name, kernel in self._kernels.items():
                self._passes[name].append(timed(partial(self._multiply, kernel)))

    @torch.inference_mode()
    def _multiply(self, kernel: Sequence[torch.nn.Module]) -> None:
        for layer, rows in zip(kernel, self._inputs, strict=True):
            product = layer(rows)
        product[0, 0].item()  # waits for an accelerator


def generate_rates(model: Any, batches: list[list[Tokens]], stops: frozenset[int]) -> tuple[float, float]:
    """Positions a second with every row counted to the end of its batch, and with each counted to its own end."""
    pad, full, useful, seconds = min(stops), 0, 0, 0.0
    decoder = {"do_sample": True, "temperature": 1.0, "top_p": 0.9, "top_k": 0, "pad_token_id": pad}
    torch.manual_seed(0)
    # `generate` gets the same kernels as the engine, and an accelerator loads them before the clock starts.
    with shape_free_attention():
        model.generate(torch.tensor([batches[0][0][:8]], device=model.device), max_new_tokens=2, **decoder)
        for batch in batches:
            width = max(map(len, batch))
            ids = torch.tensor([(pad,) * (width - len(row)) + row for row in batch], device=model.device)
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch], device=model.device)
            started = time.perf_counter()
            replies = model.generate(ids, attention_mask=mask, max_new_tokens=24, **decoder)[:, width:].tolist()
            seconds += time.perf_counter() - started
            full += sum(map(len, replies))
            useful += sum(next((n for n, token in enumerate(row, 1) if token in stops), len(row)) for row in replies)
    return full / seconds, useful / seconds


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
