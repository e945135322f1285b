"""Compiles the matrix products for each supported GPU, as their launcher would, on a machine with no GPU."""

import re

import pytest
import torch

from backends.kernels.triton import dense, matmul, skinny
from backends.kernels.triton.linear import TritonLinearOps, warm_up_token_counts
from backends.quantization.packed import PackedMatrix
from loaders.models.ffn import MLP
from loaders.models.mixers import Attention
from loaders.models.shard import Span
from loaders.models.spec import LayerSpec, ModelSpec
from loaders.planner.matrix_memory import choose_packing
from tests.support.compiling import SHARED_MEMORY_BYTES, assert_all_fit, compile_only, kernel_names
from tests.support.matrix_cases import STORED_FORMATS

ALL_TOKEN_COUNTS = (4, 8, 16, 32, 64, 256, 300)


def linear_ops(capability):
    return TritonLinearOps(80, SHARED_MEMORY_BYTES[capability], hopper=capability >= 90)


def empty(name, dtype, experts, rows, columns):
    """Returns uninitialized matrices for the second of two shards."""
    if name == "dense":
        return torch.empty(experts, rows, columns, dtype=dtype)
    packing = choose_packing(Span(columns, 2 * columns), 2 * columns, STORED_FORMATS[name], dtype.itemsize)
    return PackedMatrix.empty(packing, experts, rows, "cpu")


def run_layer(ops, name, dtype, rows):
    inputs = torch.empty(rows, 1024, dtype=dtype)
    ops.linear(inputs, empty(name, dtype, 1, 64, 1024)[0], inputs[0, :64])


@pytest.mark.parametrize(
    "capability",
    [pytest.param(item, marks=() if item in (86, 90) else pytest.mark.slow) for item in SHARED_MEMORY_BYTES],
)
def test_every_kernel_compiles(monkeypatch, capability):
    compiled, ops = compile_only(monkeypatch, capability), linear_ops(capability)
    gate_up = torch.empty(2 * 5120, 1024, dtype=torch.bfloat16)
    if fused := ops.fuses_activation(256, gate_up):
        for rows in (32, 256):
            ops.gated(gate_up[:rows], gate_up, "silu")
    assert fused == (capability in (90, 100))
    matrix = empty("int8 by 128, act-order", torch.bfloat16, 1, 64, 1024)[0]
    for rows in (4, 32, 300):
        ops.linear(torch.empty(rows, 1024, dtype=torch.bfloat16), matrix)
    ops.linear(torch.empty(1, 5120, dtype=torch.bfloat16), torch.empty(8, 5120, dtype=torch.bfloat16))
    for rows in (1, 300):
        ops.linear(gate_up[:rows], empty("nvfp4", torch.bfloat16, 1, 64, 1024)[0])
    expected = kernel_names(dense, matmul) | {"permute_columns", "skinny_gemm"}
    assert {kernel.__name__ for kernel, _ in compiled} == expected - (
        set() if fused else {"gated_gemm", "dense_gemm"}
    )
    assert_all_fit(compiled, capability)
    assert_subnormals_are_kept(compiled)


def assert_subnormals_are_kept(compiled):
    for kernel, binary in compiled:
        if kernel.__name__ in ("gemv", "skinny_gemm", "gemm", "dequantize"):
            assert ".ftz" not in binary.asm["ptx"], "codes are subnormal numbers"


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_wgmma_is_awaited_before_its_registers_are_overwritten(monkeypatch, name):
    compiled = compile_only(monkeypatch, 90)
    matrix = empty(name, torch.bfloat16, 1, 64, 1024)[0]
    TritonLinearOps(1, SHARED_MEMORY_BYTES[90]).linear(torch.empty(32, 1024, dtype=torch.bfloat16), matrix)
    _, last_dot, rest = compiled[0][1].asm["ptx"].rpartition("wgmma.mma_async")
    assert last_dot and "wgmma.wait_group.sync.aligned 0" in rest.partition("bra")[0]


@pytest.mark.parametrize("capability", [90, pytest.param(86, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name",
    [
        "int4",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("int4 by 32, no zeros", "int4 by 64, act-order", "int8", "fp8 by 128")
        ),
    ],
)
def test_weights_stay_in_their_threads_registers(monkeypatch, capability, name):
    """The skinny kernel is only right if Triton gives element i of a flat tensor to thread i."""
    compiled = compile_only(monkeypatch, capability)
    for rows in (4, 16, 32):
        run_layer(linear_ops(capability), name, torch.bfloat16, rows)
    binaries = {kernel.__name__: binary.asm for kernel, binary in compiled}
    for ir in (binary.asm["ttgir"] for kernel, binary in compiled if kernel is skinny.skinny_gemm):
        (layout,) = set(re.findall(r"mma\.sync.*? : tensor<\d+xi32, (.*?)>, tensor", ir))
        assert f"{layout} = #ttg.blocked<{{sizePerThread = [1], threadsPerWarp = [32]," in ir
    assert "skinny_gemm" in binaries
    # The GEMM is slow if Triton moves the dequantized weights to other threads through shared memory.
    loop = next(
        block for block in binaries["gemm"]["ptx"].split("$L__BB") if "mma" in block and "x2" in block
    )
    assert not re.search(r"st\.shared|stmatrix|shfl", loop)


def test_a_skinny_product_asks_for_the_next_weights_before_it_multiplies(monkeypatch):
    compiled, matrix = compile_only(monkeypatch, 90), empty("int4", torch.bfloat16, 1, 64, 8192)[0]
    linear_ops(90).linear(torch.empty(4, 8192, dtype=torch.bfloat16), matrix)
    sass = compiled[0][1].asm["sass"]
    assert sass.index("ACQBULK") < sass.rindex("LDG.E.EF") < sass.index("HMMA")  # ACQBULK is `pdl_wait`.


@pytest.mark.parametrize(
    ("tokens", "rows", "columns", "warps", "loads_ahead"),
    [
        (1, 28672, 4096, 1, True),  # All programs just fit.
        (4, 34816, 5120, 4, False),  # They must queue.
        (4, 4096, 14336, 8, True),
        (4, 5120, 17408, 8, False),  # Only 4 warps could load ahead.
        (16, 28672, 4096, 4, False),
        (4, 4096, 384, 2, True),  # More warps would have nothing to read.
    ],
)
def test_the_skinny_products_warps_on_an_h100(tokens, rows, columns, warps, loads_ahead):
    tiles = skinny.skinny_tiles(tokens, rows, columns // 8, num_sms=132)
    assert (tiles.warps, tiles.loads_ahead) == (warps, loads_ahead)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 90, 100, 120])  # 8.9 gets the code and the memory of 8.6
@pytest.mark.parametrize(
    ("name", "dtype", "counts"),
    [
        ("int4", torch.bfloat16, ALL_TOKEN_COUNTS),
        ("fp8 by 128", torch.float16, (1, 32, 256)),
        ("int4 by 64, act-order", torch.float16, (1, 256)),
        ("int8 by 128, act-order", torch.float32, (1, 256)),
        ("nvfp4", torch.bfloat16, (1, 256)),
    ],
    ids=str,
)
def test_every_tile_size_fits_in_shared_memory(monkeypatch, capability, name, dtype, counts):
    compiled = compile_only(monkeypatch, capability)
    for rows in counts:
        run_layer(linear_ops(capability), name, dtype, rows)
    assert_all_fit(compiled, capability)
    assert_subnormals_are_kept(compiled)


@pytest.mark.slow
def test_no_batch_size_compiles_a_kernel_after_warm_up(monkeypatch):
    compiled, ops = compile_only(monkeypatch, 90), linear_ops(90)
    formats = (("self_attn.o_proj", STORED_FORMATS["int4"]),)
    layer = LayerSpec(Attention(8, 8, 128, 1.0), MLP(1024), formats=formats)
    for rows in warm_up_token_counts(ModelSpec("llama", (layer,), 1024, 32, 64), 600):
        run_layer(ops, "int4", torch.bfloat16, rows)
    warm = {binary.hash for _, binary in compiled}
    for rows in range(1, 601):
        run_layer(ops, "int4", torch.bfloat16, rows)
    assert {binary.hash for _, binary in compiled} == warm
