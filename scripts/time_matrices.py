"""Time the products of a layer of Llama-3.1-8B and of Mixtral's experts on the first visible GPU.

Run it as `python -m scripts.time_matrices`. Each figure is from replays of a graph whose weights are far
larger than the L2 cache. "dense" is bfloat16: through cuBLAS, and for experts through the grouped kernel.
"""

import math
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from backends.kernels.triton.linear import TritonLinearOps
from backends.quantization.packed import Matrix, PackedMatrix, pack_scales
from loaders.devices.cards import generation_of
from loaders.models.shard import Span
from loaders.models.weight_format import WeightFormat
from loaders.planner.matrix_memory import choose_packing

FORMATS = {
    "dense": None,
    "int8": WeightFormat("int8", 0),
    "fp8": WeightFormat("fp8", 0),
    "int4": WeightFormat("int4", 128, has_zeros=True),
}
LAYERS, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 32, 4096, 14336, 8, 2
SHAPES = {
    "qkv_proj": (6144, HIDDEN),
    "o_proj": (HIDDEN, HIDDEN),
    "gate_up_proj": (2 * INTERMEDIATE, HIDDEN),
    "down_proj": (HIDDEN, INTERMEDIATE),
}
TOKEN_COUNTS = (1, 16, 256, 2048)
ALTERNATIVES = {
    1: [
        {"gemv_rows": block, "gemv_warps": warps} for block, warps in [(4, 4), (2, 4), (8, 2), (4, 2), (4, 1)]
    ],
    16: [{"programs_per_sm": programs} for programs in (2, 8)],
}
ROTATED_BYTES = 256 * 2**20

Calls = list[Callable[[], Tensor]]


class Case(NamedTuple):
    kind: str
    rows: int
    changes: dict[str, Any]  # to the fields of TritonLinearOps
    experts: bool = False


def random_matrices(kind: str, count: int, rows: int, columns: int, device: str) -> Matrix:
    if (weight_format := FORMATS[kind]) is None:
        return torch.empty(count, rows, columns, dtype=torch.bfloat16, device=device).normal_(std=0.02)
    packing = choose_packing(Span(0, columns), columns, weight_format, 2)
    matrices = PackedMatrix.empty(packing, count, rows, torch.device(device))
    matrices.words.view(torch.uint8).random_()
    scales = (1 + torch.rand(count, rows, packing.groups.size, device=device)) / 4096
    matrices.scales.copy_(pack_scales(packing, scales, None))
    return matrices


def workloads(case: Case, ops: TritonLinearOps, device: str) -> Iterator[tuple[Calls, float]]:
    """For each column of the table, calls that each read other weights, and the bytes that one reads."""
    ops = replace(ops, **case.changes)

    def inputs(columns: int) -> Tensor:
        return torch.randn(case.rows, columns, dtype=torch.bfloat16, device=device)

    if not case.experts:
        for rows, columns in SHAPES.values():
            nbytes = random_matrices(case.kind, 1, rows, columns, "meta").nbytes
            copies = max(4, math.ceil(ROTATED_BYTES / nbytes))
            stack, batch = random_matrices(case.kind, copies, rows, columns, device), inputs(columns)
            yield [partial(ops.linear, batch, stack[copy]) for copy in range(copies)], nbytes
        return
    gate_up, down = (
        random_matrices(case.kind, EXPERTS, *SHAPES[name], device) for name in ("gate_up_proj", "down_proj")
    )
    routings = [torch.rand(case.rows, EXPERTS, device=device).topk(TOP_K) for _ in range(3)]
    fraction_read = (
        statistics.mean(len(set(topk_ids.flatten().tolist())) for _, topk_ids in routings) / EXPERTS
    )
    calls: Calls = [
        partial(ops.experts, inputs(HIDDEN), topk_ids, topk_weights, gate_up, down, _gate)
        for topk_weights, topk_ids in routings
    ]
    yield calls, fraction_read * (gate_up.nbytes + down.nbytes)


def _gate(gate_up: Tensor) -> Tensor:
    """Moves the bytes that an activation does."""
    return gate_up[:, :INTERMEDIATE] * gate_up[:, INTERMEDIATE:]


def _linear_ops() -> TritonLinearOps:
    gpu = triton.runtime.driver.active.utils.get_device_properties(0)
    hopper = generation_of(torch.cuda.get_device_capability()).has_hopper_features
    return TritonLinearOps(gpu["multiprocessor_count"], gpu["max_shared_mem"], hopper)


def _compile(case: Case) -> None:
    for calls, _ in workloads(case, _linear_ops(), "cuda"):
        calls[0]()
    del calls
    torch.cuda.empty_cache()


def _seconds_per_call(calls: Calls) -> float:
    for call in calls:
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]  # type: ignore[no-untyped-call]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    replay_ms: float = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    return replay_ms / 1e3 / len(calls)


def all_cases() -> list[Case]:
    cases = [
        Case(kind, rows, changes)
        for rows in TOKEN_COUNTS
        for kind, weight_format in FORMATS.items()
        for changes in [{}, *(ALTERNATIVES.get(rows, []) if weight_format else [])]
    ]
    return cases + [Case(kind, rows, {}, experts=True) for rows in TOKEN_COUNTS for kind in FORMATS]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This script needs a CUDA device.")
    cases = all_cases()
    # Compiling would take most of the time, so other processes fill Triton's cache first.
    processes = max(1, min(12, os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // (6 * 2**30)))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, cases))

    print(f"{torch.cuda.get_device_name()}: microseconds, and GB/s of weights; ms for {LAYERS} layers")
    for experts, columns in ((False, SHAPES), (True, ["Mixtral's experts"])):
        print(f"\nkind  rows{''.join(f'{name:>18}' for name in columns)}{'ms':>9}")
        for case in (case for case in cases if case.experts == experts):
            timed = [
                (_seconds_per_call(calls), size) for calls, size in workloads(case, _linear_ops(), "cuda")
            ]
            cells = "".join(f"{seconds * 1e6:12.1f}{size / seconds / 1e9:6.0f}" for seconds, size in timed)
            total_ms = LAYERS * 1e3 * sum(seconds for seconds, _ in timed)
            changes = " ".join(f"{name}={value}" for name, value in case.changes.items())
            print(f"{case.kind:5}{case.rows:5}{cells}{total_ms:9.2f} {changes}", flush=True)


if __name__ == "__main__":
    main()
