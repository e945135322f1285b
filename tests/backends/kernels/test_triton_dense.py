"""Unquantized products for a few tokens, on the GPU or else in Triton's interpreter."""

import pytest
import torch

from backends.kernels.linear import ReferenceLinearOps
from tests.support.interpreter import INTERPRETED, run_interpreted

ON_GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if ON_GPU else torch.float16
COLUMNS = 4112 if ON_GPU else 272  # Neither is a whole number of tiles.
LARGE = 9002 if ON_GPU else 2050


def test_in_the_interpreter():
    run_interpreted(f"{__file__}::TestKernels")


test_in_the_interpreter.__test__ = not ON_GPU


def random_inputs(count, rows, device):
    torch.manual_seed(0)
    inputs, matrix = torch.randn(count, COLUMNS), torch.randn(rows, COLUMNS) / COLUMNS**0.5
    return (tensor.to(device, DTYPE) for tensor in (inputs, matrix, torch.randn(rows)))


def assert_close(result, expected):
    tolerance = 2 * torch.finfo(DTYPE).eps
    torch.testing.assert_close(result.float(), expected, rtol=tolerance, atol=tolerance)


class TestKernels:
    __test__ = ON_GPU or INTERPRETED

    @pytest.fixture
    def ops(self):
        from backends.kernels.triton.dense import DenseLinearOps
        from backends.kernels.triton.hardware import LARGEST_SHARED_MEMORY_BYTES

        if not ON_GPU:
            return DenseLinearOps(7, LARGEST_SHARED_MEMORY_BYTES, hopper=True)
        gpu = torch.cuda.get_device_properties(0)
        return DenseLinearOps(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.major >= 9)

    @pytest.mark.parametrize(("count", "rows"), [(3, 6), (2, LARGE), (17, LARGE), (32, LARGE)])
    def test_a_product_writes_only_its_own_outputs(self, ops, device, count, rows):
        inputs, matrix, bias = random_inputs(count, rows, device)
        wider = inputs.new_full((count + 1, rows + 3), torch.nan)
        ops.linear_into(inputs, matrix, bias, output := wider[:count, 1 : rows + 1])
        assert_close(output, inputs.float() @ matrix.float().T + bias)
        assert wider.isfinite().sum() == output.numel()

    @pytest.mark.parametrize(("count", "activation"), [(4, "silu"), (31, "gelu_tanh")])
    def test_gated(self, ops, device, count, activation):
        inputs, gate_up, _ = random_inputs(count, LARGE, device)
        if ON_GPU and not ops.fuses_activation(count, gate_up):
            pytest.skip("needs Hopper")
        expected = ReferenceLinearOps().gated(inputs.float(), gate_up.float(), activation)
        assert_close(ops.gated(inputs, gate_up, activation), expected)
