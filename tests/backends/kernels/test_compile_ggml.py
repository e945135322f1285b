"""Compiles the kernels for GGUF's block types for each supported GPU, on a machine with no GPU."""

import pytest
import torch

from backends.kernels.interface import Experts, ExpertWeights
from backends.kernels.triton import ggml, matmul
from backends.kernels.triton.linear import TritonLinearOps, warm_up_token_counts
from backends.quantization.ggml import GgmlMatrix
from loaders.models.ffn import MLP
from loaders.models.mixers import Attention
from loaders.models.shard import Span
from loaders.models.spec import LayerSpec, ModelSpec
from loaders.models.weight_format import ggml_format
from loaders.planner.ggml_packing import GgmlPacking
from tests.support.compiling import (
    SHARED_MEMORY_BYTES,
    assert_all_fit,
    compile_only,
    kernel_names,
    spilled_bytes,
)


def multiply(capability, kind, dtype, counts):
    ops = TritonLinearOps(80, SHARED_MEMORY_BYTES[capability], hopper=capability >= 90)
    matrix = GgmlMatrix.empty(GgmlPacking.of(kind, Span(0, 1024)), 1, 64, torch.device("cpu"))[0]
    for count in counts:
        ops.linear(torch.empty(count, 1024, dtype=dtype), matrix)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "kind", "dtype"),
    [
        (80, "Q4_0", torch.float16),
        (86, "IQ4_XS", torch.bfloat16),
        (120, "Q6_K", torch.bfloat16),
    ],
    ids=str,
)
def test_every_kernel_compiles_and_fits(monkeypatch, capability, kind, dtype):
    compiled = compile_only(monkeypatch, capability)
    multiply(capability, kind, dtype, (1, 256, 257))
    assert {kernel.__name__ for kernel, _ in compiled} == kernel_names(ggml) | {"gemm", "sum_splits"}
    assert_all_fit(compiled, capability)
    assert all(spilled_bytes(binary) <= 256 for _, binary in compiled)


@pytest.mark.slow
def test_no_batch_size_compiles_a_kernel_after_warm_up(monkeypatch):
    compiled, formats = compile_only(monkeypatch, 90), (("self_attn.o_proj", ggml_format("Q4_K")),)
    spec = ModelSpec(
        "llama", (LayerSpec(Attention(8, 8, 128, 1.0), MLP(1024), formats=formats),), 1024, 32, 64
    )
    multiply(90, "Q4_K", torch.bfloat16, warm_up_token_counts(spec, 2048))
    warm = {binary.hash for _, binary in compiled}
    multiply(90, "Q4_K", torch.bfloat16, range(1, 300))
    assert {binary.hash for _, binary in compiled} == warm
    assert_all_fit(compiled, 90)
    products = [binary.asm["ptx"] for kernel, binary in compiled if kernel is matmul.gemm]
    assert products and not any(".ftz" in ptx for ptx in products), "codes are subnormal numbers"
    # Decoded weights go to the tensor cores in registers.
    before_the_dot = {ptx.partition("wgmma.mma_async")[0] for ptx in products}
    assert not any("st.shared" in ptx or "stmatrix" in ptx for ptx in before_the_dot)


@pytest.mark.slow
def test_the_largest_tile_of_experts_fits_a_consumer_gpu(monkeypatch):
    """A grid type needs the most shared memory."""
    compiled, packing = compile_only(monkeypatch, 86), GgmlPacking.of("IQ3_S", Span(0, 512))
    inputs = torch.empty(300, 512, dtype=torch.bfloat16)
    gate_up, down = inputs.new_empty(2, 1024, 512), GgmlMatrix.empty(packing, 2, 512, torch.device("cpu"))
    experts = Experts(ExpertWeights(gate_up, down, 2), "silu", 2, True)
    TritonLinearOps(80, SHARED_MEMORY_BYTES[86]).moe(inputs, inputs[:, :2], experts)
    assert "grouped_gemm" in {kernel.__name__ for kernel, _ in compiled}
    assert_all_fit(compiled, 86)
