"""Compiles the FP8 kernels for each GPU that has FP8 arithmetic, on a machine with no GPU."""

import pytest
import torch
import triton

from backends.kernels.interface import Norm
from backends.kernels.triton import fp8_kernels
from backends.kernels.triton.launch import TritonKernels
from backends.kernels.triton.linear import TritonLinearOps, warm_up_token_counts
from backends.quantization.packed import PackedMatrix
from loaders.models.ffn import MLP
from loaders.models.shard import Shard, Span
from loaders.planner.matrix_memory import choose_packing, matmul_scratch_bytes
from tests.backends.kernels.test_scratch import peak_bytes
from tests.support.compiling import (
    SHARED_MEMORY_BYTES,
    assert_all_fit,
    compile_only,
    kernel_names,
    spilled_bytes,
)
from tests.support.matrix_cases import STORED_FORMATS
from tests.support.planning import model, placed


def chip(capability):
    return 132, SHARED_MEMORY_BYTES[capability], capability >= 90


def empty(name, rows, columns):
    packing = choose_packing(Span(0, columns), columns, STORED_FORMATS[name], 2)
    return PackedMatrix.empty(packing, 1, rows, "cpu")[0]


def inputs(tokens, columns):
    """The products stay in Triton, since the library is asked only for bfloat16."""
    return torch.empty(tokens, columns, dtype=torch.float16)


@pytest.mark.parametrize(
    "capability", [89, *(pytest.param(item, marks=pytest.mark.slow) for item in (90, 100, 120))]
)
def test_every_kernel_compiles(monkeypatch, capability):
    compiled = compile_only(monkeypatch, capability)
    kernels, ops = TritonKernels(*chip(capability)), TritonLinearOps(*chip(capability), True)
    by_row, by_block = empty("fp8", 4096, 4096), empty("fp8 by 128", 4096, 4096)
    ops.gated(inputs(1, 4096), by_block, "silu")
    kernels.act_and_mul_fp8(inputs(2, 2 * 14336), "silu")
    for tokens, matrix in ((32, by_row), (256, by_block), (2048, by_row)):
        ops.linear(
            kernels.add_and_norm_fp8(inputs(tokens, 4096), None, Norm(torch.empty(4096), 1e-5)), matrix
        )
    assert {kernel.__name__ for kernel, _ in compiled} >= kernel_names(fp8_kernels) | {"quantize_fp8"}
    assert_all_fit(compiled, capability)
    for kernel, binary in compiled:
        assert spilled_bytes(binary) <= 8, kernel.__name__  # Triton 3.6 spills two registers of one.
        if kernel is fp8_kernels.fp8_gemm and capability != 100:  # 10.0 names the type in a descriptor.
            assert ".e4m3.e4m3" in binary.asm["ptx"]


@pytest.mark.parametrize(("rows", "columns"), [(4096, 14336), (6144, 4096), (28672, 4096), (1000, 960)])
def test_warm_up_meets_every_variant(monkeypatch, rows, columns):
    ops, matrix, launches = TritonLinearOps(*chip(89), True), empty("fp8", rows, columns), []

    def record(kernel, *arguments, grid, **options):
        constants = (value for value, own in zip(arguments, kernel.params, strict=True) if own.is_constexpr)
        dtypes = (value.dtype for value in arguments if torch.is_tensor(value))
        launches.append((kernel.__name__, *constants, *dtypes, *options.values()))

    def variants(counts):
        launches.clear()
        for tokens in counts:
            ops.linear(inputs(tokens, columns), matrix)
        return set(launches)

    monkeypatch.setattr(triton.JITFunction, "run", record)
    spec = placed("4090", model("8B", quantization="fp8")).spec
    assert variants(warm_up_token_counts(spec, 600)) == variants(range(1, 601))


@pytest.mark.parametrize("tokens", [16, 256, 16384])
def test_the_plan_counts_the_quantized_inputs(monkeypatch, tokens):
    monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: None)  # a kernel allocates nothing
    ops, weights = TritonLinearOps(*chip(89), True), MLP(4096).weights(256, Shard.empty())
    down = {"down_proj": weights["down_proj"]}
    formats = tuple((part.module, STORED_FORMATS["fp8"]) for part in down["down_proj"].parts)
    matrix, values = empty("fp8", 256, 4096), inputs(tokens, 4096)
    peak = peak_bytes(lambda: ops.linear(values, matrix)) - 2 * tokens * 256
    assert peak <= matmul_scratch_bytes(down, formats, tokens, 2, True) <= 2 * peak
