"""An ordinary forward pass with no cache. It is the reference for the faster engines, and the last fallback."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from oracle.targets.engine.base import Engine, Query, Rollout, Tokens
from oracle.targets.engine.distribution import Floats
from oracle.targets.torch.cores import core_sharing
from oracle.targets.torch.devices import is_out_of_memory, shape_free_attention
from oracle.targets.torch.sampler import one_step

_TOKENS_PER_PASS = 4096


def steady_length(config: Any) -> int | None:
    """Returns the input length beyond which the rotary embedding is rescaled, or None if it never is."""
    config = config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    schemes = [parameters, *(scheme for scheme in parameters.values() if isinstance(scheme, dict))]
    lengths = [
        scheme["original_max_position_embeddings"] if kind == "longrope" else config.max_position_embeddings
        for scheme in schemes
        if (kind := scheme.get("rope_type", "")) == "longrope" or "dynamic" in kind
    ]
    return min(lengths, default=None)


class PlainEngine(Engine):
    batch_rows = 32

    def __init__(self, model: Any) -> None:
        self._model = model
        self._can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._tokens_per_pass = _TOKENS_PER_PASS

    def run(self, queries: Sequence[Query]) -> list[Rollout]:
        # Only sequences of equal length are batched together, so no padding is needed.
        waiting: dict[int, list[int]] = {}
        for index, query in enumerate(queries):
            waiting.setdefault(len(query.prompt) + len(query.prefix), []).append(index)
        answers: dict[int, Rollout] = {}
        for length, indices in waiting.items():
            while batch := indices[: max(self._tokens_per_pass // length, 1)]:
                try:
                    logits = self._forward([queries[index].prompt + queries[index].prefix for index in batch], keep=1)
                except (RuntimeError, MemoryError) as error:
                    if len(batch) == 1 or not is_out_of_memory(error):
                        raise
                    self._tokens_per_pass = len(batch) * length // 2
                    continue
                answers.update(zip(batch, one_step(logits[:, 0], [queries[i] for i in batch]), strict=True))
                del indices[: len(batch)]
        return [answers[index] for index in range(len(queries))]

    def logits_along(self, prompt: Tokens, reply: Tokens) -> Floats:
        """Returns the logits before each token of the reply. It takes two passes if RoPE is rescaled midway."""
        early = (steady_length(self._model.config) or 0) - len(prompt) + 1
        spans = [(0, early), (early, len(reply))] if 0 < early < len(reply) else [(0, len(reply))]
        parts = [self._forward([prompt + reply[: end - 1]], keep=end - start)[0] for start, end in spans]
        return torch.cat(parts).float().cpu().numpy()

    def close(self) -> None:
        self._model = None

    @torch.inference_mode()
    def _forward(self, sequences: list[Tokens], keep: int) -> torch.Tensor:
        options = {"logits_to_keep": keep} if self._can_skip_logits else {}
        core_sharing.adapt()
        with shape_free_attention():
            output = self._model(torch.tensor(sequences, device=self._model.device), use_cache=False, **options)
        logits: torch.Tensor = output.logits[:, -keep:]
        return logits
