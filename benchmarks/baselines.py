"""What the engine is held against: other ways to generate, and the model's matrix products alone."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch
import transformers

from benchmarks.bench import timed
from oracle.targets.engine.base import Tokens
from oracle.targets.torch.devices import shape_free_attention
from oracle.targets.torch.packing import PackedLinear, can_pack
from oracle.types.decoder import Decoding

OWN_KERNEL = "the model's own layers"

_LIMIT_ROWS = 256
_PAUSE_OVER_PASS = 6
_PAGE = 64


class LinearLayers:
    """Times the model's matrix products alone, between the engine's batches, since a machine's speed drifts."""

    def __init__(self, model: Any) -> None:
        layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
        self._inputs = [
            torch.randn(_LIMIT_ROWS, layer.in_features, dtype=model.dtype, device=model.device) for layer in layers
        ]
        self._kernels: dict[str, Sequence[torch.nn.Module]] = {OWN_KERNEL: layers}
        if can_pack(model):
            self._kernels["packed weights"] = list(map(PackedLinear, layers))
        for kernel in self._kernels.values():
            self._multiply(kernel)
        self._passes: dict[str, list[float]] = {name: [] for name in self._kernels}
        self._due = 0.0

    @property
    def seconds_spent(self) -> float:
        return sum(map(sum, self._passes.values()))

    def rates(self) -> dict[str, float]:
        return {name: _LIMIT_ROWS / fmean(seconds) for name, seconds in self._passes.items()}

    def after_batch(self) -> None:
        if time.perf_counter() >= self._due:
            for name, kernel in self._kernels.items():
                self._passes[name].append(timed(partial(self._multiply, kernel)))
            self._due = time.perf_counter() + _PAUSE_OVER_PASS * sum(each[-1] for each in self._passes.values())

    @torch.inference_mode()
    def _multiply(self, kernel: Sequence[torch.nn.Module]) -> None:
        for layer, rows in zip(kernel, self._inputs, strict=True):
            product = layer(rows)
        product[0, 0].item()  # waits for an accelerator


def generate_rates(
    model: Any, batches: list[list[Tokens]], stops: frozenset[int], decoding: Decoding
) -> tuple[float, float]:
    """Positions a second with every row counted to the end of its batch, and with each counted to its own end."""
    pad, full, useful, seconds = min(stops), 0, 0, 0.0
    decoder = _sampling(decoding) | {"pad_token_id": pad}
    torch.manual_seed(0)
    # cuDNN's attention would plan anew at each step. An accelerator loads its kernels before the clock starts.
    with shape_free_attention():
        model.generate(torch.tensor([batches[0][0][:8]], device=model.device), **decoder | {"max_new_tokens": 2})
        for batch in batches:
            width = max(map(len, batch))
            ids = torch.tensor([(pad,) * (width - len(row)) + row for row in batch], device=model.device)
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch], device=model.device)
            started = time.perf_counter()
            replies = model.generate(ids, attention_mask=mask, **decoder)[:, width:].tolist()
            seconds += time.perf_counter() - started
            full += sum(map(len, replies))
            useful += sum(next((n for n, token in enumerate(row, 1) if token in stops), len(row)) for row in replies)
    return full / seconds, useful / seconds


def generate_batch_rate(model: Any, prompts: list[Tokens], decoding: Decoding) -> float:
    """Tokens a second of transformers' continuous batching, without the time that it takes to start and stop."""
    config = transformers.GenerationConfig(**_sampling(decoding), eos_token_id=-1)
    pages = len(prompts) * -(-(max(map(len, prompts)) + decoding.max_new_tokens) // _PAGE)
    # On a CPU it would otherwise size its cache by all of the machine's memory.
    cache = {"page_size": _PAGE, "num_blocks": pages, "max_batch_tokens": 512} if model.device.type == "cpu" else {}
    batching = transformers.ContinuousBatchingConfig(**cache)
    outputs = model.generate_batch(list(map(list, prompts)), config, batching, record_timestamps=True).values()
    if errors := [output.error for output in outputs if output.error]:
        raise RuntimeError(errors[0])
    seconds = max(each.lifespan[1] for each in outputs) - min(each.lifespan[0] for each in outputs)
    return float(sum(len(output.generated_tokens) for output in outputs) / seconds)


def vllm_rate_of(model: str, dtype: str, decoding: Decoding) -> Callable[[list[Tokens]], float]:
    """Starts vLLM, and returns what measures its tokens a second on some prompts."""
    from vllm import LLM, SamplingParams

    llm = LLM(model, dtype=dtype, max_model_len=1024, enforce_eager=not torch.cuda.is_available())
    sampling = SamplingParams(
        temperature=decoding.temperature,
        top_p=decoding.top_p,
        max_tokens=decoding.max_new_tokens,
        ignore_eos=True,
        detokenize=False,
    )

    def rate(prompts: list[Tokens]) -> float:
        llm.reset_prefix_cache()
        requests = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
        seconds = timed(lambda: llm.generate(requests, sampling, use_tqdm=False))
        return len(prompts) * decoding.max_new_tokens / seconds

    return rate


def _sampling(decoding: Decoding) -> dict[str, Any]:
    return {"do_sample": True, **decoding.model_dump(include={"temperature", "top_k", "top_p", "max_new_tokens"})}
