"""The plain twin: an ordinary forward pass with no cache. The reference, and the fallback for any architecture."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from oracle.decoding.distribution import Distribution, Floats, cut_and_list
from oracle.engines.base import Engine, Query, Tokens

_TOKENS_A_PASS = 4096


@torch.inference_mode()
def distributions(logits: torch.Tensor, queries: Sequence[Query]) -> list[list[Distribution]]:
    """Apply each query's decoder to its row of logits, which it overwrites.

    What touches the whole vocabulary runs here, on the device and for all rows at once.
    """
    scores = logits.float()
    for row, query in zip(scores, queries, strict=True):
        if query.decoding.penalises:
            seen, taken_off = map(torch.from_numpy, query.decoding.penalties(query.prompt, query.prefix))
            seen, penalty = seen.to(row.device), query.decoding.repetition_penalty
            row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty) - taken_off.to(row)
    temperatures = [query.decoding.temperature_before_cuts for query in queries]
    if set(temperatures) != {1}:
        scores /= torch.tensor(temperatures, device=scores.device)[:, None]
    rows = torch.log_softmax(scores, -1, out=scores).cpu().numpy()
    return [[cut_and_list(row, q.decoding, q.width, q.draw, q.must_list)] for row, q in zip(rows, queries, strict=True)]


def is_out_of_memory(error: BaseException) -> bool:
    message = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in message or "can't allocate memory" in message


class PlainEngine(Engine):
    batch_rows = 32

    def __init__(self, model: Any) -> None:
        self._model = model
        self._can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._tokens_a_pass = _TOKENS_A_PASS

    def run(self, queries: Sequence[Query]) -> list[list[Distribution]]:
        # Only sequences of one length go together, so there is no padding to get wrong.
        waiting: dict[int, list[int]] = {}
        for index, query in enumerate(queries):
            waiting.setdefault(len(query.prompt) + len(query.prefix), []).append(index)
        answers: dict[int, list[Distribution]] = {}
        for length, indices in waiting.items():
            while batch := indices[: max(self._tokens_a_pass // length, 1)]:
                try:
                    logits = self._forward([queries[index].prompt + queries[index].prefix for index in batch], keep=1)
                except (RuntimeError, MemoryError) as error:
                    if len(batch) == 1 or not is_out_of_memory(error):
                        raise
                    self._tokens_a_pass = len(batch) * length // 2
                    continue
                answers.update(zip(batch, distributions(logits[:, 0], [queries[i] for i in batch]), strict=True))
                del indices[: len(batch)]
        return [answers[index] for index in range(len(queries))]

    def logits_along(self, prompt: Tokens, reply: Tokens) -> Floats:
        """The logits before each token of the reply, from one pass."""
        return self._forward([prompt + reply[:-1]], keep=len(reply))[0].float().cpu().numpy()

    @torch.inference_mode()
    def _forward(self, sequences: list[Tokens], keep: int) -> torch.Tensor:
        options = {"logits_to_keep": keep} if self._can_skip_logits else {}
        output = self._model(torch.tensor(sequences, device=self._model.device), use_cache=False, **options)
        logits: torch.Tensor = output.logits[:, -keep:]
        return logits
