"""The Triton matrix products against the float32 reference, on the GPU or else in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from backends.kernels.linear import ReferenceLinearOps
from backends.quantization.packed import MixedMatrix
from loaders.models.shard import Span
from tests.support.interpreter import INTERPRETED, run_interpreted
from tests.support.matrix_cases import FLOAT_FORMATS, STORED_FORMATS, MatrixCase

ON_GPU = torch.cuda.is_available()
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no bfloat16
TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-5}
FORMATS = {**STORED_FORMATS, "int4 from floats": FLOAT_FORMATS["int4"], "dense": None}
FORMATS |= {"mixed": [FORMATS["fp8 by 128"], None], "fp4 and dense": [FORMATS["nvfp4"], None]}
REFERENCE = ReferenceLinearOps()

# Rows of each part, stored columns, and the shard's columns.
SHAPES = {
    "whole": ([4096, 1024, 1024], 4096, Span(0, 4096)) if ON_GPU else ([16, 8, 8], 1024, Span(0, 1024)),
    "shard": ([4096], 14336, Span(4800, 9600)) if ON_GPU else ([40], 576, Span(200, 392)),
    "odd": ([37, 5], 331, Span(0, 331)),
    "gpt-oss": ([2880, 2880] if ON_GPU else [9, 4], 2880, Span(0, 2880)),
    "group edges": ([37, 5], 704, Span(96, 416)),
}
LINEAR_CASES = [
    ("dense", "shard", HALF),
    ("dense", "odd", torch.float32),
    ("int4", "whole", HALF),
    ("int4", "shard", torch.float16),
    ("int4 from floats", "odd", torch.float32),
    ("int4 by 32, no zeros", "odd", HALF),
    ("int4 by 64, act-order", "odd", HALF),
    ("int4 by 64, act-order", "shard", HALF),
    ("int8", "whole", HALF),
    ("int8 by 128, act-order", "shard", torch.float32),
    ("fp8", "shard", HALF),
    ("fp8 by 128", "odd", torch.float16),
    ("mxfp4", "gpt-oss", HALF),
    ("mxfp4", "group edges", torch.float32),
    ("mxfp4", "odd", torch.float16),
    ("nvfp4", "whole" if ON_GPU else "odd", HALF),
    ("nvfp4", "group edges", torch.float16),
    ("nvfp4", "shard", torch.float32),
    ("mixed", "odd", HALF),
]


@pytest.mark.parametrize(
    "selected", ["shard and int8", pytest.param("not (shard and int8)", marks=pytest.mark.slow)]
)
def test_in_the_interpreter(selected):
    run_interpreted("-k", selected, f"{__file__}::TestLinearOps")


test_in_the_interpreter.__test__ = not ON_GPU


def assert_close(result, expected, roundings=1):
    assert result.shape == expected.shape and result.is_contiguous()
    errors = (result.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    assert (errors <= roundings * TOLERANCES[result.dtype]).all(), (len(result), errors.max())


def in_float32(item):
    if isinstance(item, MixedMatrix):
        return MixedMatrix(tuple(map(in_float32, item.segments)))
    return item.float() if torch.is_tensor(item) else item


class TestLinearOps:
    __test__ = ON_GPU or INTERPRETED

    @pytest.fixture
    def ops(self):
        from backends.kernels.triton.linear import TritonLinearOps

        torch.manual_seed(0)
        if not ON_GPU:
            return TritonLinearOps(3, 99 * 1024)
        gpu = torch.cuda.get_device_properties(0)
        return TritonLinearOps(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.major >= 9)

    @pytest.mark.parametrize(("name", "shape", "dtype"), LINEAR_CASES, ids=str)
    def test_linear(self, ops, device, name, shape, dtype):
        part_rows, stored_columns, columns = SHAPES[shape]
        matrix = MatrixCase(FORMATS[name], part_rows, stored_columns, device=device).read(dtype, columns)[0]
        bias = torch.randn(sum(part_rows)).to(device, dtype) if "int4" in name or shape == "odd" else None
        every_class = shape == "whole" and (ON_GPU or name == "int8")
        for count in [1, 3, 17, 40, 130, 300] if every_class else [1, 16, 257]:
            inputs = torch.randn(count, columns.size).to(device, dtype)
            result = ops.linear(inputs, matrix, bias)
            assert_close(result, REFERENCE.linear(*map(in_float32, (inputs, matrix, bias))))
            if ON_GPU:
                assert ops.linear(inputs, matrix, bias).equal(result)

    @pytest.mark.parametrize(("name", "lowest", "highest"), [("mxfp4", 107, 127), ("nvfp4", 0, 255)])
    def test_every_fp4_code_and_scale_is_decoded_exactly(self, ops, device, name, lowest, highest):
        """Each input row has a single 1, so each result is one weight, which the dtype holds exactly."""
        case = MatrixCase(FORMATS[name], [64], 64, device=device)
        stored = case.reader.tensors["0.0.weight"]
        scale_bytes = lowest + torch.arange(stored.scales[3:].numel()) % (highest + 1 - lowest)
        stored.scales[3:] = scale_bytes.where(scale_bytes & 127 != 127, 0 if lowest == 0 else 127).view(
            64, -1
        )
        if stored.global_scale is not None:
            stored.global_scale.fill_(0.5)
        matrix, values = case.read(HALF)[0], case.values()[0]
        for columns in ([0], [37], [63], list(range(64)), list(range(64)) * 5):
            inputs = torch.eye(64)[columns].to(device, HALF)
            assert ops.linear(inputs, matrix).float().equal(values.T[columns])

    @pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
    def test_gated(self, ops, device, activation):
        """No size is a whole number of tiles."""
        if ON_GPU and not ops.hopper:
            pytest.skip("needs Hopper's TMA")
        count, intermediate, columns = (1000, 5000, 1032) if ON_GPU else (260, 136, 72)
        inputs = torch.randn(count, columns).to(device, HALF)
        gate_up = (torch.randn(2 * intermediate, columns) / columns**0.5).to(device, HALF)
        expected = REFERENCE.gated(inputs.float(), gate_up.float(), activation)
        assert_close(ops.gated(inputs, gate_up, activation), expected)

    @pytest.mark.parametrize("count", [1, 30, 256] if ON_GPU else [1, 30])
    def test_dense(self, ops, device, count):
        """With 256 tokens on an H100, and with 30 in the interpreter, K is split in two."""
        rows, columns = 4096 if ON_GPU else 8 if count == 1 else 768, 8208
        inputs, matrix = (torch.randn(size, columns).to(device, HALF) for size in (count, rows))
        result = replace(ops, hopper=ops.hopper or not ON_GPU).linear(inputs, matrix)
        assert_close(result, inputs.float() @ matrix.float().T, roundings=2)
