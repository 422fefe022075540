"""Paged attention, for decoding in float32 on a CPU: one call to a compiled kernel for each layer.

Tiles must gather their keys and values first. For a reply's own, that copy takes longer than the attention itself.
"""

import ctypes
import math
import sys
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from oracle.targets.torch.attention.base import KvCache, TreePass
from oracle.targets.torch.attention.kernels import Scoring
from oracle.targets.torch.devices import is_on_x86
from oracle.targets.torch.slots import Claim, joined

_NO_WINDOW, _NO_SINK = 1 << 40, -1e30


def can_page(model: Any) -> bool:
    """The gain has been measured only on x86 under Linux."""
    return is_on_x86(model) and model.dtype == torch.float32 and sys.platform == "linux"


class CpuPagedPass(TreePass):
    @staticmethod
    def lay_out(cache: KvCache, claims: Sequence[Claim]) -> list[Tensor]:
        """Returns the rows in the order of their paths, where each of those paths starts, and all their slots."""
        paths = [claim.prompt.path + claim.path for claim in claims]
        order = sorted(range(len(paths)), key=paths.__getitem__)
        paths = [paths[row] for row in order]
        offsets = list(accumulate(map(len, paths), initial=0))
        return [torch.tensor(order), torch.tensor(offsets), torch.from_numpy(joined(paths))]

    def _read(self, pool: Tensor, query: Tensor, scoring: Scoring) -> Tensor:
        # Numba is slow to import, and a failure here only makes the probe choose tiles.
        from oracle.targets.torch.attention.numba_kernel import compiled

        (rows, query_heads, size), (capacity, _, heads, _) = query.shape, pool.shape
        if (query.dtype, pool.dtype, pool.shape[3]) != (torch.float32, torch.float32, size):
            raise TypeError("paged attention needs queries and keys of one size, in float32")
        sizes = torch.tensor([rows, heads, query_heads // heads, capacity, scoring.window or _NO_WINDOW])
        factors = query.new_tensor([scoring.scale, scoring.cap or 0])
        # A C function cannot raise. If it runs out of memory, the NaN that it leaves makes the sampler fail.
        output = query.new_full(query.shape, math.nan)
        sinks = query.new_full([query_heads], _NO_SINK) if scoring.sinks is None else scoring.sinks.float()
        tensors = [sizes, factors, sinks, pool, query, output, self._positions, *self._layout]
        tensors = [each.contiguous() for each in tensors]
        arguments = (ctypes.c_void_p * len(tensors))(*(each.data_ptr() for each in tensors))
        if _parallel_for()(0, rows, 1, compiled(size).address, arguments):
            raise RuntimeError("torch could not run paged attention on its threads")
        return output


@cache
def _parallel_for() -> Any:
    """A function of torch's stable C interface. It shares a range among the threads that the caller may use."""
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function
