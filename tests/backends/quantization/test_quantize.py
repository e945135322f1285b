"""The error of quantizing while loading, on synthetic weights."""

import pytest
import torch

from backends.quantization.loader import MatrixLoader
from backends.quantization.packed import dequantize_packed
from loaders.models.weights import Linear, Part
from tests.support.matrix_cases import FLOAT_FORMATS, InMemoryCheckpoint


def quantized(weights, kind):
    rows, columns = weights.shape
    loader = MatrixLoader(
        InMemoryCheckpoint({"m.weight": weights}, weights.device), torch.bfloat16, lambda _: None
    )
    matrix = loader.linear(Linear.of(columns, Part.whole("m", rows)), (("m", FLOAT_FORMATS[kind]),), "")
    return dequantize_packed(matrix, torch.float32)[:, :columns]


@pytest.mark.parametrize(("kind", "max_error"), [("int8", 0.009), ("fp8", 0.028), ("int4", 0.102)])
def test_error_on_rows_of_any_size(device, kind, max_error):
    torch.manual_seed(0)
    sizes = torch.logspace(-8, 2, 200)[:, None].to(device)
    weights = torch.randn(200, 576).to(device)
    assert (quantized(weights * sizes, kind) / sizes - weights).norm() < max_error * weights.norm()


@pytest.mark.parametrize("kind", FLOAT_FORMATS)
def test_zeros_stay_zero_and_constant_groups_keep_their_value(device, kind):
    weights = torch.tensor([0.0, 0.25, -3.0], device=device)[:, None].repeat(1, 129)
    weights[:, 5] = 0
    torch.testing.assert_close(quantized(weights, kind), weights, rtol=1e-3, atol=0)


@pytest.mark.parametrize("kind", FLOAT_FORMATS)
def test_a_damaged_weight_is_not_hidden(device, kind):
    weights = torch.ones(2, 128, device=device)
    weights[1, 3] = torch.nan
    assert not quantized(weights, kind).isfinite().all()
