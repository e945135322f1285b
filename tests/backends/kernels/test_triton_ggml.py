"""The kernels for GGUF's block types against the `gguf` package, on a GPU or in Triton's interpreter."""

import pytest
import torch

from backends.kernels.interface import Experts, ExpertWeights
from backends.kernels.linear import ReferenceLinearOps
from backends.kernels.triton.linear import TritonLinearOps
from backends.quantization.packed import MixedMatrix
from loaders.models.ggml_types import GGML_TYPES
from loaders.models.shard import Span
from tests.support.ggml_cases import random_matrix
from tests.support.interpreter import INTERPRETED, run_interpreted

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HALF = torch.bfloat16 if ON_GPU else torch.float16  # The interpreter has no bfloat16.
TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5}
OPS = TritonLinearOps(8, 99 * 1024, hopper=ON_GPU and torch.cuda.get_device_capability() >= (9, 0))
REFERENCE = ReferenceLinearOps()


@pytest.mark.skipif(ON_GPU, reason="the kernels run on the GPU")
@pytest.mark.slow
def test_in_the_interpreter():
    run_interpreted(f"{__file__}::TestKernels")


def random_inputs(count, columns, dtype=HALF):
    """A few columns are far larger than the rest, as in a trained model."""
    inputs = torch.randn(count, columns, generator=torch.Generator().manual_seed(count))
    inputs[:, 5::97] *= 30
    return inputs.to(DEVICE, dtype)


def assert_close(result, expected, roundings=1):
    assert result.shape == expected.shape
    assert (result.float() - expected).norm() <= roundings * TOLERANCES[result.dtype] * expected.norm()


class TestKernels:
    __test__ = ON_GPU or INTERPRETED

    @pytest.mark.parametrize("kind", GGML_TYPES)
    def test_every_type(self, kind):
        """The rows end within a tile, and within a block."""
        stack, (values,) = random_matrix(kind, 7, 768, Span(256, 608), DEVICE)
        row_ids = torch.tensor([6, 0, 6], dtype=torch.int32, device=DEVICE)
        assert OPS.embedding(row_ids, stack[0], torch.float32).equal(values[row_ids])
        for count in (1, 3):
            inputs = random_inputs(count, 352)
            assert_close(OPS.linear(inputs, stack[0]), inputs.float() @ values.T)

    @pytest.mark.parametrize(
        ("kinds", "columns", "dtype"),
        [
            (("Q4_K", "Q3_K"), Span(0, 1024), HALF),
            (("Q5_K", "IQ2_XS"), Span(128, 384), torch.float16),
            (("Q2_K", "Q8_0"), Span(96, 256), torch.float32),
        ],
    )
    def test_mixed_types_with_a_bias_on_a_shard(self, kinds, columns, dtype):
        """With 1,024 columns, K is split."""
        stacks, values = zip(*(random_matrix(kind, 5, 1024, columns, DEVICE) for kind in kinds), strict=True)
        bias = random_inputs(1, 10, dtype)[0]
        for count in (1, 20, 257):
            inputs = random_inputs(count, columns.size, dtype)
            expected = inputs.float() @ torch.cat(values, 1)[0].T + bias
            assert_close(OPS.linear(inputs, MixedMatrix(stacks)[0], bias), expected, roundings=2)

    @pytest.mark.parametrize("count", [1, 70])
    def test_the_fused_activation(self, count):
        stack, (values,) = random_matrix("Q4_1", 2 * 35, 96, device=DEVICE)
        inputs = random_inputs(count, 96)
        assert OPS.fuses_activation(count, stack[0])
        assert_close(OPS.gated(inputs, stack[0], "silu"), REFERENCE.gated(inputs.float(), values, "silu"), 2)

    @pytest.mark.parametrize(
        ("count", "gate_up_kinds", "down_kind"),
        [(1, ("MXFP4",), "IQ3_XXS"), (70, ("Q5_0", "Q4_0"), "IQ2_S"), (9, ("IQ4_NL",), "Q4_K")],
    )
    def test_experts(self, count, gate_up_kinds, down_kind):
        rows = 64 // len(gate_up_kinds)
        stacks, values = zip(
            *(random_matrix(kind, rows, 32, None, DEVICE, 2) for kind in gate_up_kinds), strict=True
        )
        down, down_values = random_matrix(down_kind, 32, 256, Span(64, 96), DEVICE, 2)
        inputs, logits = random_inputs(count, 32), random_inputs(count, 3)
        packed, floats = (
            Experts(ExpertWeights(*matrices, 3, 1, None, None), "silu", 2, True)
            for matrices in ((MixedMatrix(stacks), down), (torch.cat(values, 1), down_values))
        )
        assert_close(OPS.moe(inputs, logits, packed), REFERENCE.moe(inputs.float(), logits, floats), 3)
