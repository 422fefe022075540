"""The tuned engine against transformers' `generate`, and against the speed of the model's own matrix products."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from benchmarks.bench import Bench, Figure, tokens
from oracle.engines.base import Query, Tokens
from oracle.engines.packing import PackedLinear, can_pack
from oracle.engines.torch_loading import load_model

_SEQUENCES, _SAMPLES_A_PROMPT = 64, 8
_LIMIT_ROWS = 256


def measure(bench: Bench) -> Iterator[Figure]:
    target = bench.target(temperature=1.0)
    checkpoint = bench.models.checkpoint(target)
    prompts = [checkpoint.codec.encode_chat(case.messages()) for case in bench.cases]
    plain = load_model(target, checkpoint.config)
    limits = [_limit(plain)]

    bench.cool()
    engine = bench.models.engine(target)
    prefill = _timed(lambda: engine.run([Query(prompt, (), target.decoding({})) for prompt in prompts]))
    results, seconds = bench.run(target, bench.cases, until="budget", token_budget=500 if bench.quick else 1000)
    ours, decoding_only = tokens(results) / (prefill + seconds), tokens(results) / seconds

    limit = max(*limits, _limit(plain))
    real, padded = _generate(plain, prompts, checkpoint.codec.stop_tokens, batches=1 if bench.quick else None)
    yield Figure("oracle, positions a second", ours)
    yield Figure("generate, positions a second", real)
    yield Figure("generate, counting its padding too", padded)
    yield Figure("oracle / generate", ours / real, "at least 5", ours >= 5 * real)
    yield Figure("oracle without prefill, positions a second", decoding_only)
    yield Figure("matrix-product limit, rows a second", limit)
    yield Figure("oracle / limit", decoding_only / limit, "at least 0.65", decoding_only >= 0.65 * limit)


@torch.inference_mode()
def _limit(model: Any) -> float:
    """With the faster of torch's own kernel and the one that the engine uses, in the best of several passes."""
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    inputs = [torch.randn(_LIMIT_ROWS, layer.in_features, dtype=model.dtype, device=model.device) for layer in layers]
    kernels: list[Sequence[torch.nn.Module]] = [layers, *([list(map(PackedLinear, layers))] if can_pack(model) else [])]

    def one_pass(kernel: Sequence[torch.nn.Module]) -> float:
        def multiply() -> None:
            for layer, rows in zip(kernel, inputs, strict=True):
                product = layer(rows)
            product[0, 0].item()  # waits for an accelerator

        return _timed(multiply)

    return _LIMIT_ROWS / min(one_pass(kernel) for kernel in kernels for _ in range(4))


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
