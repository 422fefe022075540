"""The decoding loop. A batch's tokens, positions and slots stay on the device, and every step has the same shapes."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from oracle.targets.torch.attention.base import KvCache
from oracle.targets.torch.sampler import Sampled, Sampler
from oracle.targets.torch.slots import Claim, joined


class Batch:
    def __init__(self, cache: KvCache, claims: Sequence[Claim]) -> None:
        """All of each claim's tokens but the last must be in the cache."""
        queries, lengths = [claim.query for claim in claims], np.array([claim.steps for claim in claims])
        self.steps = int(lengths.max())
        self._sampler = Sampler(queries, self.steps, cache.device)
        order, self._rows = self._sampler.order, len(queries)
        rows = cache.limits.rounded(len(order))
        self._layout = cache.decoding_pass.lay_out(cache, [claims[row] for row in order])

        state = np.zeros((len(claims), 2 + self.steps), dtype=np.int64)
        state[:, 0] = [(query.prefix or query.prompt)[-1] for query in queries]
        state[:, 1] = [len(query.prompt) + len(query.prefix) - 1 for query in queries]
        state[:, 2:][np.arange(self.steps) < lengths[:, None]] = joined(each.path[-each.steps :] for each in claims)
        # A row that only pads the batch is a copy of the first.
        on_device = torch.from_numpy(state[order + order[:1] * (rows - len(order))]).to(cache.device)
        self._tokens, self._starts, self._slots = on_device[:, 0], on_device[:, 1], on_device[:, 2:]
        self._sources = torch.arange(rows, device=cache.device)
        self._sources[self._rows :] = 0
        self._taken = torch.zeros_like(self._starts)

    def decode(self, forward: Callable[..., Tensor]) -> list[Sampled]:
        """`forward` takes each row's token, position and slot, and then the layout. It returns the logits."""
        for _ in range(self.steps):
            self._step(forward)
            was_going = self._sampler.settle()
            self._advance()
            if not was_going:
                break
        return self._sampler.rollouts()

    def _step(self, forward: Callable[..., Tensor]) -> None:
        written = self._slots.gather(1, self._taken[:, None])[:, 0]
        self._sampler.pick(forward(self._tokens, self._starts + self._taken, written, *self._layout)[: self._rows])

    def _advance(self) -> None:
        """A row that has ended repeats its last step, which changes nothing."""
        tokens, going = (column.to(self._tokens.device)[self._sources] for column in self._sampler.advance())
        self._tokens, self._taken = tokens.where(going, self._tokens), self._taken + going
