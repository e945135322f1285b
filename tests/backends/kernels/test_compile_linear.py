"""Compiles the matrix products for each supported GPU, as their launcher would, on a machine with no GPU."""

import pytest
import torch

from backends.kernels.triton import dense, matmul, routing
from backends.kernels.triton.linear import TritonLinearOps, warm_up_token_counts
from backends.quantization.packed import PackedMatrix
from loaders.models.shard import Span
from loaders.models.spec import Experts, ModelSpec
from loaders.planner.matrix_memory import choose_packing
from tests.support.compiling import SHARED_MEMORY_BYTES, assert_all_fit, compile_only, kernel_names
from tests.support.matrix_cases import STORED_FORMATS, random_routing

ALL_TOKEN_COUNTS = (1, 16, 32, 64, 256, 300)


def empty(name, dtype, experts, rows, columns):
    """Returns uninitialized matrices for the second of two shards."""
    if name == "dense":
        return torch.empty(experts, rows, columns, dtype=dtype)
    packing = choose_packing(Span(columns, 2 * columns), 2 * columns, STORED_FORMATS[name], dtype.itemsize)
    return PackedMatrix.empty(packing, experts, rows, "cpu")


def run_layer(ops, name, dtype, rows, experts=Experts(4, 2)):  # noqa: B008 - it is frozen
    inputs = torch.empty(rows, 1024, dtype=dtype)
    ops.linear(inputs, empty(name, dtype, 1, 64, 1024)[0], inputs[0, :64])
    if name not in ("dense", "int4"):
        return
    gate_up, down = (
        empty(name, dtype, experts.num_experts, 256, 1024),
        empty(name, dtype, experts.num_experts, 1024, 128),
    )
    routes = random_routing(rows, experts.num_experts, experts.top_k, "cpu")
    ops.experts(inputs, *routes, gate_up, down, lambda both: both[:, :128].contiguous())


@pytest.mark.parametrize("capability", [86, 90])
def test_every_kernel_compiles(monkeypatch, capability):
    compiled = compile_only(monkeypatch, capability)
    ops = TritonLinearOps(80, SHARED_MEMORY_BYTES[capability], hopper=capability >= 90)
    gate_up = torch.empty(2 * 5120, 1024, dtype=torch.bfloat16)
    if fused := ops.fuses_activation(256, gate_up):
        ops.gated(gate_up[:256], gate_up, "silu")
    assert fused == ops.hopper
    matrix = empty("int8 by 128, act-order", torch.bfloat16, 1, 64, 1024)[0]
    for rows in (1, 16, 300):
        ops.linear(torch.empty(rows, 1024, dtype=torch.bfloat16), matrix)
    ops.linear(torch.empty(1, 5120, dtype=torch.bfloat16), torch.empty(8, 5120, dtype=torch.bfloat16))
    routing.sort_by_expert[(4,)](
        torch.empty(8, dtype=torch.int64), matrix.orders, matrix.orders, 8, 4, 16, 1024
    )
    unused = set() if fused else {"gated_gemm"}
    assert {kernel.__name__ for kernel, _ in compiled} == kernel_names(dense, matmul, routing) - unused
    assert_all_fit(compiled, capability)


def test_wgmma_is_awaited_before_its_registers_are_overwritten(monkeypatch):
    compiled = compile_only(monkeypatch, 90)
    matrix = empty("int4", torch.bfloat16, 1, 64, 1024)[0]
    TritonLinearOps(1, SHARED_MEMORY_BYTES[90]).linear(torch.empty(16, 1024, dtype=torch.bfloat16), matrix)
    _, last_dot, rest = compiled[0][1].asm["ptx"].rpartition("wgmma.mma_async")
    assert last_dot and "wgmma.wait_group.sync.aligned 0" in rest.partition("bra")[0]


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
@pytest.mark.parametrize(
    ("name", "dtype", "counts"),
    [
        ("dense", torch.bfloat16, ALL_TOKEN_COUNTS),
        ("dense", torch.float32, (16, 256)),
        ("int4", torch.bfloat16, ALL_TOKEN_COUNTS),
        ("fp8 by 128", torch.float16, (1, 32, 256)),
        ("int4 by 64, act-order", torch.float16, (1, 256)),
        ("int8 by 128, act-order", torch.float32, (1, 256)),
    ],
    ids=str,
)
def test_every_tile_size_fits_in_shared_memory(monkeypatch, capability, name, dtype, counts):
    compiled = compile_only(monkeypatch, capability)
    for rows in counts:
        run_layer(TritonLinearOps(80, SHARED_MEMORY_BYTES[capability]), name, dtype, rows)
    assert_all_fit(compiled, capability)
    assert not any(".ftz" in binary.asm["ptx"] for _, binary in compiled), "codes are subnormal numbers"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "experts"), [("int4", Experts(16, 2)), ("dense", Experts(8, 2))], ids=str)
def test_no_batch_size_compiles_a_kernel_after_warm_up(monkeypatch, name, experts):
    compiled, ops = compile_only(monkeypatch, 90), TritonLinearOps(132, SHARED_MEMORY_BYTES[90])
    spec = ModelSpec(
        "mixtral", 1, 1024, 8, 8, 128, 128, 32, 64, experts=experts, weight_format=STORED_FORMATS.get(name)
    )
    for rows in warm_up_token_counts(spec, 600):
        run_layer(ops, name, torch.bfloat16, rows, experts)
    warm = {binary.hash for _, binary in compiled}
    for rows in range(1, 601):
        run_layer(ops, name, torch.bfloat16, rows, experts)
    assert {binary.hash for _, binary in compiled} == warm
