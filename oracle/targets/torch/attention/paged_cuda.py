"""Paged attention, for decoding on CUDA: one Triton kernel for each layer.

The layout's shapes depend on little but the number of rows, so that a few CUDA graphs serve a whole run.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from oracle.targets.torch.attention.base import KvCache, TreePass
from oracle.targets.torch.attention.kernels import Scoring
from oracle.targets.torch.slots import Claim, Slots, joined

_NO_WINDOW = _EVERY_SLOT = 1 << 30
_FEWEST_SLOTS = 1 << 19
_QUERIES_A_PROGRAM = 32
_FEWEST_IN_A_PRODUCT = 16
"""Triton multiplies no smaller blocks."""
_BLOCK_BYTES = 8192
OPTIONS = {"num_warps": 4, "num_stages": 2}


class CudaPagedPass(TreePass):
    @staticmethod
    def lay_out(cache: KvCache, claims: Sequence[Claim]) -> list[Tensor]:
        """Returns a table of the rows in the order of their prompts, each row's place in it, and all the slots.

        The table's columns are the row, where its prompt's slots start and how many they are, where its reply's start,
        and how many slots it shares with the row above.
        """
        by_edge = {claim.prompt.edge: claim.prompt.path for claim in claims}
        ranks = {edge: rank for rank, edge in enumerate(sorted(by_edge, key=by_edge.__getitem__))}
        prompts, own = [by_edge[edge] for edge in ranks], np.array([ranks[claim.prompt.edge] for claim in claims])
        paths = prompts + [claim.path for claim in claims]
        lengths = np.fromiter(map(len, paths), np.int64, len(paths))
        starts, order = lengths.cumsum() - lengths, own.argsort(kind="stable")
        own = own[order]
        shared = lengths[own]
        shared[own.searchsorted(range(len(prompts)))] = [0, *(_common_length(*pair) for pair in pairwise(prompts))]
        table = np.stack([order, starts[own], lengths[own], starts[len(prompts) + order], shared], axis=1)

        # What only pads the table reads nothing of its own, and a row that only pads the pass is a copy of the first.
        padding = cache.limits.rounded(len(claims)) - len(claims)
        table = np.pad(table, ((0, padding), (0, 0)), mode="edge").astype(np.int32)
        table[len(claims) :, -1] = _EVERY_SLOT
        places = order.argsort()[np.pad(np.arange(len(claims)), (0, padding))]
        used = torch.from_numpy(joined(paths).astype(np.int32))
        slots = used.new_empty(max(cache.limits.rounded(len(used), 1), _FEWEST_SLOTS), device=cache.device)
        slots[: len(used)] = used
        return [torch.from_numpy(table).to(cache.device), torch.from_numpy(places).to(cache.device), slots]

    def _read(self, pool: Tensor, query: Tensor, scoring: Scoring) -> Tensor:
        # Not every build of torch has Triton, and a failure here only makes the probe choose tiles.
        from triton import cdiv, next_power_of_2

        from oracle.targets.torch.attention.triton_kernel import attend

        (rows, query_heads, size), heads, (table, places, slots) = query.shape, pool.shape[2], self._layout
        sharers, query = query_heads // heads, query.contiguous()
        together, block_size = max(_QUERIES_A_PROGRAM // sharers, 1), max(next_power_of_2(size), _FEWEST_IN_A_PRODUCT)
        block_keys = min(max(_BLOCK_BYTES // pool.itemsize // block_size, _FEWEST_IN_A_PRODUCT), 64)
        tensors = (output := torch.empty_like(query)), query, pool, self._positions, table, slots, scoring.sinks
        shapes = heads, sharers, size, together, next_power_of_2(together * sharers), block_keys, block_size
        with torch.cuda.device_of(query):
            attend[cdiv(rows, together), heads](
                *tensors, rows, scoring.window or _NO_WINDOW, scoring.scale, scoring.cap, *shapes, **OPTIONS
            )
        return output.index_select(0, places)


def _common_length(one: Slots, other: Slots) -> int:
    """Two paths through a trie never meet again once they have parted."""
    length = min(len(one), len(other))
    return int(np.count_nonzero(np.equal(one[:length], other[:length])))
