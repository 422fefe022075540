"""Turns a batch of logits into next-token distributions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from oracle.targets.engine.base import Query
from oracle.targets.engine.distribution import Distribution, truncate_and_list
from oracle.targets.torch.top_tokens import top_tokens

# On a CPU, truncating without a sort is faster. MPS has no float64, which summing the tail needs.
_TOP_TOKENS_DEVICES = {"cuda"}


@torch.inference_mode()
def distributions(logits: Tensor, queries: Sequence[Query]) -> list[list[Distribution]]:
    """Applies each query's decoder to its row of logits. It may overwrite `logits`."""
    scores = logits.float()
    _penalise(scores, queries)
    temperatures = [query.decoding.temperature_before_cuts for query in queries]
    if set(temperatures) - {1}:
        scores /= torch.tensor(temperatures, device=scores.device)[:, None]
    torch.log_softmax(scores, -1, out=scores)
    if scores.device.type in _TOP_TOKENS_DEVICES:
        return [[listed] for listed in top_tokens(scores, queries)]
    rows = scores.cpu().numpy()
    return [
        [truncate_and_list(row, q.decoding, q.width, q.draw, q.must_list)] for row, q in zip(rows, queries, strict=True)
    ]


def _penalise(scores: Tensor, queries: Sequence[Query]) -> None:
    parts = []
    for row, query in enumerate(queries):
        if query.decoding.penalises:
            seen, taken_off = query.decoding.penalties(query.prompt, query.prefix)
            factors = np.full(len(seen), query.decoding.repetition_penalty, dtype=np.float32)
            parts.append((np.full(len(seen), row), seen, factors, taken_off.astype(np.float32)))
    if parts:
        rows, tokens, factor, less = (
            torch.from_numpy(np.concatenate(column)).to(scores.device) for column in zip(*parts, strict=True)
        )
        before = scores[rows, tokens]
        scores[rows, tokens] = torch.where(before < 0, before * factor, before / factor) - less
