"""The repetition, presence and frequency penalties of rows whose replies grow on the device."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from oracle.targets.engine.base import Query
from oracle.types.decoder import LLAMA_CPP_WINDOW

_as_array = lru_cache(maxsize=256)(np.array)


class Penalties:
    """All the queries have one decoder. Their contexts are aligned at the end, with room for `steps` more tokens."""

    def __init__(self, queries: Sequence[Query], steps: int, device: torch.device) -> None:
        self._decoding = queries[0].decoding
        lengths = np.array([(len(query.prompt) + len(query.prefix), len(query.prefix)) for query in queries])
        self._end = end = int(lengths[:, 0].max())
        context = np.zeros((len(queries), end + steps), dtype=np.int64)
        for row, query, (start, reply) in zip(context, queries, (end - lengths).tolist(), strict=True):
            row[start:reply], row[reply:end] = _as_array(query.prompt), query.prefix
        self._context = torch.from_numpy(context).to(device)
        self._start, self._reply = torch.from_numpy(end - lengths).to(device).split(1, dim=1)
        self._places = torch.arange(end + steps, device=device)

    def append(self, tokens: Tensor) -> None:
        self._context[:, self._end] = tokens
        self._end += 1

    def apply(self, logits: Tensor) -> None:
        decoding = self._decoding
        seen = (self._places >= self._start) & (self._places < self._end)
        if decoding.order == "llama.cpp":
            seen = counted = seen & (self._places >= self._end - LLAMA_CPP_WINDOW)
        else:
            counted = seen & (self._places >= self._reply)
        # Every place that does not count names the last token instead, since writing one value twice does no harm.
        last = self._context[:, self._end - 1, None]
        if (penalty := decoding.repetition_penalty) != 1:
            before = logits.gather(1, tokens := self._context.where(seen, last))
            logits.scatter_(1, tokens, torch.where(before < 0, before * penalty, before / penalty))
        if decoding.presence_penalty or decoding.frequency_penalty:
            tokens = self._context.where(counted, last)
            counts = torch.zeros_like(logits).scatter_add_(1, tokens, counted.float()).gather(1, tokens)
            taken_off = decoding.frequency_penalty * counts + decoding.presence_penalty * (counts > 0)
            logits.scatter_(1, tokens, logits.gather(1, tokens) - taken_off)
