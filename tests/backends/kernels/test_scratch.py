"""The planner's bound on the scratch memory of matrix products, against what they allocate."""

from dataclasses import replace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from backends.kernels.interface import Experts, ExpertWeights
from backends.kernels.linear import ReferenceLinearOps
from backends.quantization.ggml import GgmlMatrix
from backends.quantization.packed import PackedMatrix
from loaders.models.ffn import MLP, MoE
from loaders.models.shard import Shard, Span
from loaders.models.weight_format import ggml_format
from loaders.planner.ggml_packing import GgmlPacking
from loaders.planner.matrix_memory import choose_packing, matmul_scratch_bytes
from tests.support.matrix_cases import STORED_FORMATS

HIDDEN, INTERMEDIATE = 512, 2048


def peak_bytes(work):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def matrices(weight_format, count, rows, columns):
    if weight_format is None:
        return torch.zeros(count, rows, columns)
    if weight_format.stored_as == "ggml":
        stack = GgmlMatrix.empty(GgmlPacking.of(weight_format.kind, Span(0, columns)), count, rows, "cpu")
        return replace(stack, planes=tuple(words.zero_() for words in stack.planes))
    stack = PackedMatrix.empty(
        choose_packing(Span(0, columns), columns, weight_format, 4), count, rows, "cpu"
    )
    for tensor in (stack.words, stack.scales, stack.orders, stack.plane_groups):
        tensor.zero_()
    return stack


@pytest.mark.parametrize("runs_triton", [False, True], ids=["reference", "triton"])
@pytest.mark.parametrize("ffn", [MLP(INTERMEDIATE), MoE(8, 2, INTERMEDIATE)], ids=["one MLP", "experts"])
@pytest.mark.parametrize(
    "name",
    ["dense", "int4", "int4 by 64, act-order", "int8 by 16", "fp8", "nvfp4", "IQ4_XS", "IQ2_S", "Q2_K"],
)
@pytest.mark.parametrize("tokens", [16, 300])
def test_the_bound_holds_and_is_tight(monkeypatch, runs_triton, ffn, name, tokens):
    ops, weight_format = ReferenceLinearOps(), STORED_FORMATS.get(name) or ggml_format(name)
    if runs_triton:
        import triton

        from backends.kernels.triton.linear import TritonLinearOps

        monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: None)  # a kernel allocates nothing
        ops = TritonLinearOps(132, 227 * 1024)
    weights, experts = ffn.weights(HIDDEN, Shard.empty()), isinstance(ffn, MoE)
    parts = [part for linear in weights.values() for part in linear.parts]
    formats = tuple((part.module, weight_format) for part in parts if weight_format)
    count = ffn.num_experts if experts else 1
    gate_up = matrices(weight_format, count, 2 * INTERMEDIATE, HIDDEN)
    down = matrices(weight_format, count, HIDDEN, INTERMEDIATE)
    inputs, logits = torch.zeros(tokens, HIDDEN), torch.arange(8.0).repeat(tokens, 1)  # the worst routing

    def activate(both):
        return both[:, :INTERMEDIATE].contiguous()

    if experts:
        stacks = Experts(ExpertWeights(gate_up, down, count), "silu", 2, True)
        peak = peak_bytes(lambda: ops.moe(inputs, logits, stacks))
    else:
        peak = peak_bytes(lambda: ops.linear(activate(ops.linear(inputs, gate_up[0])), down[0]))
    counted_elsewhere = 4 * tokens * (HIDDEN + (0 if experts else 3 * INTERMEDIATE))
    scratch = matmul_scratch_bytes(weights, formats, tokens, 4, runs_triton)
    assert peak <= counted_elsewhere + scratch <= 3 * peak
