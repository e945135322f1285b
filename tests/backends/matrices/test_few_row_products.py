"""The CPU's product of a few rows, against float64."""

import pytest
import torch

from backends.matrices.few_rows import MOST_ROWS
from backends.matrices.products import TorchProducts


@pytest.mark.parametrize("has_mkl", [True, False], ids=["MKL", "no MKL"])
@pytest.mark.parametrize("rows", [0, 1, 2, 5, MOST_ROWS, MOST_ROWS + 1])
@pytest.mark.parametrize("shape", [(960, 576), (1001, 40), (6, 64), (1, 8), (0, 8), (8, 0)], ids=str)
def test_any_shape_gives_the_product(monkeypatch, has_mkl, rows, shape):
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: has_mkl)
    torch.manual_seed(0)
    matrix, bias, inputs = torch.randn(shape), torch.randn(shape[0]), torch.randn(rows, shape[1] + 3)[:, 3:]
    result = TorchProducts().linear(inputs, matrix, bias)
    expected = inputs.double() @ matrix.double().T + bias
    assert result.is_contiguous()
    torch.testing.assert_close(result, expected.float(), atol=2e-4, rtol=0)
