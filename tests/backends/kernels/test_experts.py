"""The reference mixture of experts, against sums that are written out."""

import pytest
import torch

from backends.kernels.experts import route
from backends.kernels.interface import Experts, ExpertWeights, SharedExpert
from backends.kernels.linear import ReferenceLinearOps
from loaders.models.shard import Span
from tests.support.matrix_cases import STORED_FORMATS, MatrixCase


@pytest.mark.parametrize(
    ("name", "hidden", "intermediate"),
    [("dense", 130, 70), ("int4 by 64, act-order", 130, 70), ("fp8", 130, 70), ("mxfp4", 96, 32)],
)
def test_shards_of_experts_add_up_to_the_weighted_sum(name, hidden, intermediate):
    gate_up = MatrixCase(STORED_FORMATS.get(name), [intermediate] * 2, hidden, experts=5)
    down = MatrixCase(STORED_FORMATS.get(name), [hidden], intermediate, experts=5)
    gate_up_bias, down_bias = torch.randn(5, 2 * intermediate), torch.randn(5, hidden)
    inputs, logits = torch.randn(9, hidden), torch.randn(9, 5)
    shared = SharedExpert(torch.randn(9, hidden), torch.randn(1, hidden) / 10)

    topk_weights, topk_ids = logits.softmax(1).topk(2)
    projected = torch.einsum("tkrc,tc->tkr", gate_up.values()[topk_ids], inputs) + gate_up_bias[topk_ids]
    activated = torch.nn.functional.silu(projected[..., :intermediate]) * projected[..., intermediate:]
    results = torch.einsum("tkrc,tkc->tkr", down.values()[topk_ids], activated) + down_bias[topk_ids]
    expected = torch.einsum("tkr,tk->tr", results, topk_weights)
    expected += shared.output * (inputs @ shared.gate.T).sigmoid()

    total = 0
    for held in (Span(0, 2), Span(2, 2), Span(2, 5)):
        stacks = (case.read(torch.float32, held=held) for case in (gate_up, down))
        biases = (bias[held.start : held.stop] for bias in (gate_up_bias, down_bias))
        experts = Experts(ExpertWeights(*stacks, 5, held.start, *biases), "silu", 2, renormalize=False)
        total += ReferenceLinearOps().moe(inputs, logits, experts, shared._replace(output=shared.output / 3))
    torch.testing.assert_close(total, expected)


def test_expert_scales_apply_after_renormalizing():
    logits, scales = torch.tensor([[1.0, 6.0, 1.0, 2.0]]).log(), torch.tensor([9.0, 2.0, 9.0, 3.0])
    for renormalize, expected in ((False, [1.2, 0.6]), (True, [1.5, 0.75])):
        topk_weights, topk_ids = route(logits, Experts(None, "silu", 2, renormalize, scales))
        assert topk_ids.tolist() == [[1, 3]] and topk_weights[0].tolist() == pytest.approx(expected)
