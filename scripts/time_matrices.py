"""Time the products of a layer of Llama-3.1-8B, and of three models' experts, on the first visible GPU.

Run it as `python -m scripts.time_matrices`. Each figure is from replays of a graph whose weights are far
larger than the L2 cache. "dense" is bfloat16. From Ada on, "fp8" includes quantizing the inputs, except for
experts.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from backends.kernels.interface import Experts, ExpertWeights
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
    "mxfp4": WeightFormat("mxfp4", 32),
    "nvfp4": WeightFormat("nvfp4", 16),
}
LAYERS, HIDDEN, INTERMEDIATE = 32, 4096, 14336
SHAPES = {
    "qkv_proj": (6144, HIDDEN),
    "o_proj": (HIDDEN, HIDDEN),
    "gate_up_proj": (2 * INTERMEDIATE, HIDDEN),
    "down_proj": (HIDDEN, INTERMEDIATE),
}
# Experts, top-k, hidden size and intermediate size.
EXPERT_SHAPES = {
    "Mixtral-8x7B": (8, 2, HIDDEN, INTERMEDIATE),
    "gpt-oss-20b": (32, 4, 2880, 2880),
    "Qwen3.6-35B-A3B": (256, 8, 2048, 512),
}
TOKEN_COUNTS = (1, 4, 16, 256, 2048)
ROTATED_BYTES = 256 * 2**20

Calls = list[Callable[[], Tensor]]


class Case(NamedTuple):
    kind: str
    rows: int
    experts: bool = False


def random_matrices(kind: str, count: int, rows: int, columns: int, device: str) -> Matrix:
    if (weight_format := FORMATS[kind]) is None:
        return torch.empty(count, rows, columns, dtype=torch.bfloat16, device=device).normal_(std=0.02)
    packing = choose_packing(Span(0, columns), columns, weight_format, 2)
    matrices = PackedMatrix.empty(packing, count, rows, torch.device(device))
    matrices.words.view(torch.uint8).random_()
    scales = (1 + torch.rand(count * rows, packing.groups.size, device=device)) / 4096
    if packing.is_fp4:
        scales = torch.full_like(scales, 120, dtype=torch.uint8)
    global_scale = torch.full((1,), 2.0**-15, device=device)
    matrices.scales.flatten(0, 1).copy_(pack_scales(packing, scales, None, global_scale))
    return matrices


def workloads(case: Case, ops: TritonLinearOps, device: str) -> Iterator[tuple[Calls, float]]:
    """For each column of the table, calls that each read other weights, and the bytes that one reads."""

    def inputs(columns: int) -> Tensor:
        return torch.randn(case.rows, columns, dtype=torch.bfloat16, device=device)

    if not case.experts:
        for rows, columns in SHAPES.values():
            nbytes = random_matrices(case.kind, 1, rows, columns, "meta").nbytes
            copies = max(4, math.ceil(ROTATED_BYTES / nbytes))
            stack, batch = random_matrices(case.kind, copies, rows, columns, device), inputs(columns)
            yield [partial(ops.linear, batch, stack[copy]) for copy in range(copies)], nbytes
        return
    for experts, top_k, hidden, intermediate in EXPERT_SHAPES.values():
        gate_up = random_matrices(case.kind, experts, 2 * intermediate, hidden, device)
        down = random_matrices(case.kind, experts, hidden, intermediate, device)
        stacks = Experts(ExpertWeights(gate_up, down, experts), "silu", top_k, True)
        # The first token of each call takes the next experts, so that a single token finds none in the cache.
        routings = torch.randn(experts // top_k, case.rows, experts, dtype=torch.bfloat16, device=device)
        for index, logits in enumerate(routings):
            logits[0, index * top_k : (index + 1) * top_k] += 10
        experts_read = statistics.mean(len(logits.topk(top_k).indices.unique()) for logits in routings)
        batch = inputs(hidden)
        calls: Calls = [partial(ops.moe, batch, logits, stacks) for logits in routings]
        yield calls, experts_read / experts * (gate_up.nbytes + down.nbytes)


def _linear_ops() -> TritonLinearOps:
    gpu = triton.runtime.driver.active.utils.get_device_properties(0)
    generation = generation_of(torch.cuda.get_device_capability())
    return TritonLinearOps(
        gpu["multiprocessor_count"], gpu["max_shared_mem"], generation.has_hopper_features, generation.has_fp8
    )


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
    return [
        Case(kind, rows, experts) for experts in (False, True) for rows in TOKEN_COUNTS for kind in FORMATS
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts-only", action="store_true")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This script needs a CUDA device.")
    cases = [
        case
        for case in all_cases()
        if case.kind in arguments.formats and (case.experts or not arguments.experts_only)
    ]
    # Compiling would take most of the time, so other processes fill Triton's cache first.
    processes = max(1, min(12, os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // (8 * 2**30)))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, cases))

    print(
        f"{torch.cuda.get_device_name()}: microseconds, and GB/s of weights; ms for {LAYERS} layers of Llama"
    )
    for experts in sorted({case.experts for case in cases}):
        names = "".join(f"{name:>18}" for name in (EXPERT_SHAPES if experts else SHAPES))
        print(f"\nkind  rows{names}{'' if experts else 'ms':>9}")
        for case in (case for case in cases if case.experts == experts):
            timed = [
                (_seconds_per_call(calls), size) for calls, size in workloads(case, _linear_ops(), "cuda")
            ]
            cells = "".join(f"{seconds * 1e6:12.1f}{size / seconds / 1e9:6.0f}" for seconds, size in timed)
            total_ms = "" if experts else f"{LAYERS * 1e3 * sum(seconds for seconds, _ in timed):.2f}"
            print(f"{case.kind:5}{case.rows:5}{cells}{total_ms:>9}", flush=True)


if __name__ == "__main__":
    main()
