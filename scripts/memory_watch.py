"""The most memory that a card had in use, as seen from outside the processes that use it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pynvml

from scripts.repeating import repeating

_MEMORY_INTERVAL_S = 0.02


@dataclass
class Peak:
    used_bytes: int = 0


@contextmanager
def card_memory(uuid: str) -> Iterator[Callable[[], int]]:
    """Yields a function that reads the card's used bytes. NVML needs no CUDA context, so it adds none."""
    pynvml.nvmlInit()
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        yield lambda: int(pynvml.nvmlDeviceGetMemoryInfo(handle).used)
    finally:
        pynvml.nvmlShutdown()


@contextmanager
def watching_peak(read_used_bytes: Callable[[], int]) -> Iterator[Peak]:
    """The peak is counted above what was in use on entry. A failed reading is raised on exit."""
    baseline_bytes, peak = read_used_bytes(), Peak()

    def sample() -> None:
        peak.used_bytes = max(peak.used_bytes, read_used_bytes() - baseline_bytes)

    with repeating(sample, _MEMORY_INTERVAL_S):
        yield peak
