"""Compiles the products for each supported chip, as their launcher would, with no GPU."""

import pytest
import torch

from backends.kernels.triton import dense as gated
from backends.kernels.triton import dense as vector
from backends.kernels.triton import matmul as matrices
from backends.kernels.triton import routing
from backends.kernels.triton.linear import TritonLinearOps, warm_up_token_counts
from backends.quantization.packed import PackedMatrix
from loaders.models.shard import Span
from loaders.models.spec import Experts, ModelSpec
from loaders.planner.matrix_memory import choose_packing
from tests.support.compiling import SHARED_MEMORY_BYTES, assert_all_fit, compile_only, kernel_names
from tests.support.matrix_cases import STORED_FORMATS, random_routing

ALL_ROWS = (1, 16, 32, 64, 256, 300)


def empty(name, dtype, experts, rows, columns):
    """The second shard of two."""
    if name == "dense":
        return torch.empty(experts, rows, columns, dtype=dtype)
    packing = choose_packing(Span(columns, 2 * columns), 2 * columns, STORED_FORMATS[name], dtype.itemsize)
    return PackedMatrix.empty(packing, experts, rows, "cpu")


def run_layer(products, name, dtype, rows, experts=Experts(4, 2)):  # noqa: B008 - it is frozen
    inputs = torch.empty(rows, 1024, dtype=dtype)
    products.linear(inputs, empty(name, dtype, 1, 64, 1024)[0], inputs[0, :64])
    if name not in ("dense", "int4"):
        return
    gate_up, down = (
        empty(name, dtype, experts.num_experts, 256, 1024),
        empty(name, dtype, experts.num_experts, 1024, 128),
    )
    routes = random_routing(rows, experts.num_experts, experts.top_k, "cpu")
    products.experts(inputs, *routes, gate_up, down, lambda both: both[:, :128].contiguous())


@pytest.mark.parametrize("capability", [86, 90])
def test_every_kernel_compiles(monkeypatch, capability):
    compiled = compile_only(monkeypatch, capability)
    products = TritonLinearOps(80, SHARED_MEMORY_BYTES[capability], hopper=capability >= 90)
    gate_up = torch.empty(2 * 5120, 1024, dtype=torch.bfloat16)
    if fused := products.fuses_activation(256, gate_up):
        products.gated(gate_up[:256], gate_up, "silu")
    assert fused == products.hopper
    matrix = empty("int8 by 128, act-order", torch.bfloat16, 1, 64, 1024)[0]
    for rows in (1, 16, 300):
        products.linear(torch.empty(rows, 1024, dtype=torch.bfloat16), matrix)
    products.linear(torch.empty(1, 5120, dtype=torch.bfloat16), torch.empty(8, 5120, dtype=torch.bfloat16))
    routing.sort_by_expert[(4,)](
        torch.empty(8, dtype=torch.int64), matrix.orders, matrix.orders, 8, 4, 16, 1024
    )
    assert {kernel.__name__ for kernel, _ in compiled} == kernel_names(
        matrices, routing, vector, *[gated] * fused
    )
    assert_all_fit(compiled, capability)


def test_hoppers_dots_end_before_their_registers_are_overwritten(monkeypatch):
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
        ("dense", torch.bfloat16, ALL_ROWS),
        ("dense", torch.float32, (16, 256)),
        ("int4", torch.bfloat16, ALL_ROWS),
        ("fp8 by 128", torch.float16, (1, 32, 256)),
        ("int4 by 64, act-order", torch.float16, (1, 256)),
        ("int8 by 128, act-order", torch.float32, (1, 256)),
    ],
    ids=str,
)
def test_every_class_of_tiles_fits(monkeypatch, capability, name, dtype, counts):
    compiled = compile_only(monkeypatch, capability)
    for rows in counts:
        run_layer(TritonLinearOps(80, SHARED_MEMORY_BYTES[capability]), name, dtype, rows)
    assert_all_fit(compiled, capability)
    assert not any(".ftz" in binary.asm["ptx"] for _, binary in compiled), "codes are subnormal numbers"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "experts"), [("int4", Experts(16, 2)), ("dense", Experts(8, 2))], ids=str)
def test_no_count_of_rows_compiles_anything_after_the_warm_up(monkeypatch, name, experts):
    compiled, products = compile_only(monkeypatch, 90), TritonLinearOps(132, SHARED_MEMORY_BYTES[90])
    spec = ModelSpec(
        "mixtral", 1, 1024, 8, 8, 128, 128, 32, 64, experts=experts, weight_format=STORED_FORMATS.get(name)
    )
    for rows in warm_up_token_counts(spec, 600):
        run_layer(products, name, torch.bfloat16, rows, experts)
    warm = {binary.hash for _, binary in compiled}
    for rows in range(1, 601):
        run_layer(products, name, torch.bfloat16, rows, experts)
    assert {binary.hash for _, binary in compiled} == warm
