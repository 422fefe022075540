"""The tuned engine against transformers' `generate`, and against the speed of the model's own matrix products."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from statistics import fmean
from typing import Any

import torch

from benchmarks.bench import Bench, Figure, observing, tokens
from oracle.engines.base import Query, Tokens
from oracle.engines.torch.loading import load_model
from oracle.engines.torch.packing import PackedLinear, can_pack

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
    prefill = _timed(lambda: engine.run([Query(prompt, (), target.decoding({})) for prompt in prompts]))
    with observing(engine, lambda queries, answers: limit.after_batch()):
        results, seconds = bench.run(target, bench.cases, until="budget", token_budget=500 if bench.quick else 1000)
    seconds -= limit.seconds_spent
    ours, decoding_only = tokens(results) / (prefill + seconds), tokens(results) / seconds

    real, padded = _generate(plain, prompts, checkpoint.codec.stop_tokens, batches=1 if bench.quick else None)
    yield Figure("oracle, positions a second", ours)
    yield Figure("generate, positions a second", real)
    yield Figure("generate, counting its padding too", padded)
    yield Figure("oracle / generate", ours / real, "at least 5", ours >= 5 * real)
    yield Figure("oracle without prefill, positions a second", decoding_only)
    for kernel, rate in limit.rates().items():
        yield Figure(f"matrix-product limit with {kernel}, rows a second", rate)
        goal, met = ("at least 0.65", decoding_only >= 0.65 * rate) if kernel == _OWN_KERNEL else ("", None)
        yield Figure("oracle / that limit", decoding_only / rate, goal, met)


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
                self._passes[name].append(_timed(partial(self._multiply, kernel)))

    @torch.inference_mode()
    def _multiply(self, kernel: Sequence[torch.nn.Module]) -> None:
        for layer, rows in zip(kernel, self._inputs, strict=True):
            product = layer(rows)
        product[0, 0].item()  # waits for an accelerator


def _generate(model: Any, prompts: list[Tokens], stops: frozenset[int], batches: int | None) -> tuple[float, float]:
    """Reply positions a second, and the same counting the rows that had already stopped."""
    rows = [prompt for prompt in sorted(prompts, key=len) for _ in range(_SAMPLES_A_PROMPT)]
    pad, real, padded, seconds = min(stops), 0, 0, 0.0
    torch.manual_seed(0)
    for start in range(0, len(rows), _SEQUENCES)[:batches]:
        batch = rows[start : start + _SEQUENCES]
        width = max(map(len, batch))
        ids = torch.tensor([(pad,) * (width - len(row)) + row for row in batch], device=model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch], device=model.device)
        started = time.perf_counter()
        output = model.generate(
            ids,
            attention_mask=mask,
            do_sample=True,
            temperature=1.0,
            top_p=0.9,
            top_k=0,
            max_new_tokens=24,
            pad_token_id=pad,
        )
        replies = output[:, width:].tolist()
        seconds += time.perf_counter() - started
        padded += sum(map(len, replies))
        real += sum(next((n for n, token in enumerate(reply, 1) if token in stops), len(reply)) for reply in replies)
    return real / seconds, padded / seconds


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
