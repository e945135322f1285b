"""The CPU's blocked product against float64, and the choice between it and plain `linear`."""

import pytest
import torch

from backends.kernels import linear
from backends.kernels.linear import ReferenceLinearOps


@pytest.mark.parametrize("blocked", [range(1, 33), ()], ids=["blocked", "plain"])
@pytest.mark.parametrize("num_tokens", [0, 1, 2, 5, 32, 33])
@pytest.mark.parametrize("shape", [(960, 576), (1001, 40), (6, 64), (1, 8), (0, 8), (8, 0)], ids=str)
def test_any_shape_gives_the_product(blocked, num_tokens, shape):
    torch.manual_seed(0)
    matrix, bias, inputs = (
        torch.randn(shape),
        torch.randn(shape[0]),
        torch.randn(num_tokens, shape[1] + 3)[:, 3:],
    )
    result = ReferenceLinearOps(frozenset(blocked)).linear(inputs, matrix, bias)
    expected = inputs.double() @ matrix.double().T + bias
    assert result.is_contiguous()
    torch.testing.assert_close(result, expected.float(), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("blocked_s", "chosen"),
    [(lambda tokens: 1, range(1, 33)), (lambda tokens: 4, ()), (lambda tokens: tokens, [1])],
    ids=["always faster", "twice as slow", "faster for one token"],
)
def test_the_faster_product_is_chosen_for_each_token_count(monkeypatch, blocked_s, chosen):
    clock_s = [0]

    def taking(duration_s):
        return lambda inputs, matrix: clock_s.append(clock_s[-1] + duration_s(len(inputs)))

    monkeypatch.setattr(linear.time, "perf_counter", lambda: clock_s[-1])
    monkeypatch.setattr(linear, "blocked_linear", taking(blocked_s))
    monkeypatch.setattr(linear, "linear", taking(lambda tokens: 2))
    matrices = [torch.ones(64, 32), torch.ones(4, 16, 8)]
    assert linear.tune_blocked_linear(matrices) == frozenset(chosen)


def test_only_float32_is_multiplied_in_blocks():
    assert not linear.tune_blocked_linear([torch.ones(64, 32, dtype=torch.bfloat16)])
