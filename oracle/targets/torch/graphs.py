"""Replays a forward pass as a CUDA graph, so that the host launches one piece of work in place of a thousand."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Replay = Callable[[], None]
Capture = Callable[[Callable[[], None]], Replay]
"""Records the operations that a function launches. A replay repeats them on the same memory, and runs no Python."""

_SHAPES_KEPT = 256


def cuda_capture(device: torch.device) -> Capture:
    # Graphs run one at a time and keep nothing in their scratch memory, so they share it.
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
    first: list[torch.cuda.CUDAGraph] = []

    def capture(work: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as those of a judge, may use the device meanwhile.
        with torch.cuda.device(device), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
        if not first:  # a pool cannot be used again once all its graphs are gone
            first.append(graph)
        return graph.replay

    return capture


CAPTURES: dict[str, Callable[[torch.device], Capture]] = {"cuda": cuda_capture}


class Graphs:
    """Calls a function of tensors. The first call with a set of shapes is plain, and the later ones are replays."""

    def __init__(self, function: Callable[..., Tensor], capture: Capture, most_rows: int) -> None:
        self._function, self._capture, self._most_rows = function, capture, most_rows
        self._graphs: dict[tuple[torch.Size, ...], tuple[Sequence[Tensor], Replay] | None] = {}
        self._output: Tensor | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The result has as many rows as the first input. It is valid until the next call."""
        shapes = tuple(each.shape for each in inputs)
        if self._output is None or shapes not in self._graphs:
            # This also lets libraries set themselves up, which they cannot do during a capture.
            result = self._function(*inputs)
            if self._output is None:
                self._output = result.new_empty((self._most_rows, *result.shape[1:]))
            if len(self._graphs) == _SHAPES_KEPT:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[shapes] = None
            return result
        output = self._output[: len(inputs[0])]
        places, replay = self._graphs[shapes] = self._graphs.pop(shapes) or self._record(inputs, output)
        for place, each in zip(places, inputs, strict=True):
            place.copy_(each)
        replay()
        return output

    def _record(self, inputs: Sequence[Tensor], output: Tensor) -> tuple[Sequence[Tensor], Replay]:
        places = [each.clone() for each in inputs]

        def work() -> None:
            output.copy_(self._function(*places))

        return places, self._capture(work)
