"""The products with integer and FP8 weights, on the GPU or else in Triton's interpreter."""

import pytest
import torch

from loaders.models.shard import Span
from tests.backends.kernels.test_triton_linear import ON_GPU, REFERENCE, assert_close
from tests.support.interpreter import INTERPRETED, run_interpreted
from tests.support.matrix_cases import STORED_FORMATS, MatrixCase, stored_format

DTYPES = [torch.bfloat16, torch.float16] if ON_GPU else [torch.float16]  # the interpreter has no bfloat16
FORMATS = STORED_FORMATS | {
    "int4 by 16": stored_format("int4", 16, has_zeros=True),
    "int4 by row": stored_format("int4", 0, has_zeros=True),
    "int8 by 64": stored_format("int8", 64, has_zeros=True),
    "fp8 by 32": stored_format("fp8", 32),
}


@pytest.mark.parametrize(
    "selected", ["gated and int4", pytest.param("not (gated and int4)", marks=pytest.mark.slow)]
)
def test_in_the_interpreter(selected):
    run_interpreted("-k", selected, f"{__file__}::TestPackedProducts")


test_in_the_interpreter.__test__ = not ON_GPU


class TestPackedProducts:
    __test__ = ON_GPU or INTERPRETED

    @pytest.fixture
    def ops(self):
        from backends.kernels.triton.linear import TritonLinearOps

        torch.manual_seed(0)
        if not ON_GPU:
            return TritonLinearOps(1, 99 * 1024)
        gpu = torch.cuda.get_device_properties(0)
        return TritonLinearOps(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.major >= 9)

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("name", ["int4", "int8 by 64", "int8", "fp8"])
    def test_every_code_is_decoded_exactly(self, ops, device, name, dtype):
        """The scales are a power of two, and each input row has a single 1, so each result is one weight."""
        case = MatrixCase(FORMATS[name], [32], 256, device=device)
        case.reader.tensors["0.0.weight"].scales.fill_(2.0**-7)
        matrix, values = case.read(dtype)[0], case.values()[0]
        for columns in torch.arange(256).split([1, 3, 4, 8, 16, 32, 192]):
            inputs = torch.eye(256)[columns * 37 % 256].to(device, dtype)
            assert ops.linear(inputs, matrix).float().equal(values.T[columns * 37 % 256])

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize(
        ("name", "columns"),
        [
            ("int4", Span(0, 1408)),
            ("int4 by 16", Span(0, 330)),
            ("int4 by row", Span(0, 202)),
            ("int4 by 32, no zeros", Span(0, 352)),
            ("int4 by 64, act-order", Span(400, 592)),
            ("int8 by 64", Span(0, 650)),
            ("int8 by 16", Span(0, 96)),
            ("fp8 by 32", Span(32, 608)),
            ("fp8 by 128", Span(0, 704)),
        ],
        ids=str,
    )
    def test_sizes_that_fill_no_tile(self, ops, device, name, columns, dtype):
        matrix = MatrixCase(FORMATS[name], [37, 5], 1408, device=device).read(dtype, columns)[0]
        bias = torch.randn(42).to(device, dtype)
        for count in (3, 7, 9, 17):
            # The NaNs would spoil the results if a kernel read beyond its inputs.
            inputs = torch.full((count + 1, columns.size), torch.nan).to(device, dtype)[:count].normal_()
            expected = REFERENCE.linear(inputs.float(), matrix, bias.float())
            assert_close(ops.linear(inputs, matrix, bias), expected)

    @pytest.mark.parametrize(
        ("name", "activation", "dtype"),
        [
            ("int4", "silu", DTYPES[0]),
            ("int8", "gelu_tanh", torch.float16),
            ("nvfp4", "silu", DTYPES[0]),
            ("int8 by 64", "silu", torch.float32),
        ],
        ids=str,
    )
    def test_gated(self, ops, device, name, activation, dtype):
        gate_up = MatrixCase(FORMATS[name], [45, 45], 256, device=device).read(dtype)[0]
        for count in (1, 5, 13, 20):
            inputs = torch.randn(count, 256).to(device, dtype)
            expected = REFERENCE.gated(inputs.float(), gate_up, activation)
            assert_close(ops.gated(inputs, gate_up, activation), expected, roundings=2)

    def test_parts_with_different_orders_of_columns_are_not_fused(self, ops, device):
        for name, fuses in (("int4", True), ("int4 by 64, act-order", False)):
            gate_up = MatrixCase(FORMATS[name], [16, 16], 256, device=device).read(DTYPES[0])[0]
            assert ops.fuses_activation(4, gate_up) == fuses

    def test_a_prefill_fuses_the_activation_chunk_by_chunk(self, monkeypatch, ops, device):
        """The 200 rows of each half take two whole chunks and a part of one."""
        from backends.kernels.triton import batched

        if ON_GPU and not ops.hopper:
            pytest.skip("needs Hopper's TMA")
        monkeypatch.setattr(batched, "CUBLAS_DEQUANT_ELEMENTS", 2 * 80 * 128)
        monkeypatch.setattr(batched, "_WAVE_ROWS", 16)
        gate_up = MatrixCase(FORMATS["int4"], [200, 200], 128, device=device).read(DTYPES[0])[0]
        inputs = torch.randn(260, 128).to(device, DTYPES[0])
        expected = REFERENCE.gated(inputs.float(), gate_up, "silu")
        assert_close(ops.gated(inputs, gate_up, "silu"), expected, roundings=2)
