"""CUDA graphs for decoding: one launch a step instead of hundreds."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from loaders.planning.memory import MAX_GRAPH_ROWS

GraphKey = tuple[int, bool]  # rows, and whether any has adapters


def graph_sizes(most_rows: int) -> list[int]:
    """Padding is nearly free for small batches, which wait on the weights, so the sizes can be sparse."""
    largest = min(most_rows, MAX_GRAPH_ROWS)
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, MAX_GRAPH_ROWS, 64)]
    return [*(size for size in sizes if size < largest), largest]


class DecodeGraphs:
    """A graph per batch size, with adapters and without.

    They never run at once and keep no results, so they share memory.
    """

    def __init__(self) -> None:
        self._graphs: dict[GraphKey, torch.cuda.CUDAGraph] = {}

    def __contains__(self, key: GraphKey) -> bool:
        return key in self._graphs

    @contextmanager
    def capture(self, key: GraphKey) -> Iterator[None]:
        graph = torch.cuda.CUDAGraph()
        pool = next(iter(self._graphs.values())).pool() if self._graphs else None
        # NCCL's watchdog thread calls CUDA at any time, which the default mode would count as an error.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        yield
        graph.capture_end()
        self._graphs[key] = graph

    def replay(self, key: GraphKey) -> None:
        self._graphs[key].replay()
