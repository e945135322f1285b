"""Print, as JSON, how fast the first visible GPU (or the CPU) reads memory and multiplies in bfloat16.

Cards of one model differ by several percent, so a benchmark's figures mean most beside these. For a GPU, it
also prints the bandwidth of its link to the host.
"""

import json
import time
from collections.abc import Callable

import torch

ROW_LENGTH = 4096


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Returns the seconds per call in the best of five rounds, each of ten calls queued back to back."""

    def now_s() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    rounds_s = []
    for _ in range(5):
        started_s = now_s()
        for _ in range(10):
            work()
        rounds_s.append((now_s() - started_s) / 10)
    return min(rounds_s)


def read_bytes_per_s(device: torch.device, buffer_bytes: int) -> float:
    """Returns the best bandwidth of three torch kernels that each read a buffer far larger than any cache."""
    rows = torch.empty(buffer_bytes // (4 * ROW_LENGTH), ROW_LENGTH, device=device).uniform_()
    readers = (rows.sum, lambda: rows.sum(1), lambda: rows @ rows[0])
    return rows.nbytes / min(_best_seconds(reader, device) for reader in readers)


def matmul_flop_per_s(device: torch.device, size: int) -> float:
    # The values are random because zeros draw less power, and so allow a clock that real weights never reach.
    left, right = torch.randn(2, size, size, dtype=torch.bfloat16, device=device)
    return 2 * size**3 / _best_seconds(lambda: left @ right, device)


def host_link_bytes_per_s(device: torch.device) -> float:
    """Returns the bandwidth of the copy engine, from pinned memory to the GPU."""
    on_host = torch.empty(256 << 20, dtype=torch.uint8, pin_memory=True)
    on_device = torch.empty_like(on_host, device=device)
    return on_host.nbytes / _best_seconds(lambda: on_device.copy_(on_host, non_blocking=True), device)


def main() -> None:
    if torch.cuda.is_available():
        device, name, matrix_size = torch.device("cuda"), torch.cuda.get_device_name(), 8192
        buffer_bytes = min(8 << 30, torch.cuda.mem_get_info()[0] // 2)
    else:
        device, name, matrix_size, buffer_bytes = torch.device("cpu"), "CPU", 512, 256 << 20
    ceilings = {
        "device": name,
        "torch": torch.__version__,
        "read_bytes_per_s": read_bytes_per_s(device, buffer_bytes),
        "bfloat16_flop_per_s": matmul_flop_per_s(device, matrix_size),
        "host_link_bytes_per_s": host_link_bytes_per_s(device) if device.type == "cuda" else None,
    }
    print(json.dumps(ceilings))


if __name__ == "__main__":
    main()
