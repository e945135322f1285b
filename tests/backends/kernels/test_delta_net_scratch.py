"""The planner's bound on the scratch memory of Gated DeltaNet and Mamba2, against what they allocate."""

import pytest
import torch

from backends.kernels.reference import ReferenceKernels
from loaders.models.mixers import GatedDeltaNet, Mamba2
from loaders.models.shard import Shard
from loaders.planner.recurrent_memory import recurrent_scratch_bytes
from tests.backends.kernels.test_scratch import peak_bytes
from tests.support.delta_net_cases import (
    Seq,
    describe,
    make_batch,
    make_cache,
    make_params,
    make_projected,
    run_layer,
)

STEPS = {
    "one prompt": [Seq(200, 0, 0, ((70, 1),))],
    "short prompts": [Seq(2, 0, -1, ((1, 1),))] * 20 + [Seq(64, 0, 1)],
    "decodes": [Seq(1, 0, 0, is_padding=True)] + [Seq(1, 0, -1)] * 69,
}


@pytest.mark.parametrize("runs_triton", [False, True], ids=["reference", "triton"])
@pytest.mark.parametrize(
    ("mixer", "dtype"),
    [
        (GatedDeltaNet(1, 3, 128, 128, 4), torch.bfloat16),
        (GatedDeltaNet(2, 2, 16, 48, 8), torch.float32),
        (Mamba2(1, 8, 128, 64, 4), torch.bfloat16),
    ],
    ids=describe,
)
@pytest.mark.parametrize("step", STEPS)
def test_the_bound_holds_and_is_tight(monkeypatch, runs_triton, mixer, dtype, step):
    kernels, batch = ReferenceKernels(), make_batch(STEPS[step])
    if runs_triton:
        import triton

        from backends.kernels.triton.launch import TritonKernels

        monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: None)  # a kernel allocates nothing
        kernels = TritonKernels(1, 0)
    tokens = batch.step.num_tokens
    inputs = make_projected(mixer, tokens, dtype), make_params(mixer), make_cache(mixer, 2, [0], dtype)
    peak = peak_bytes(lambda: run_layer(kernels, *inputs, batch))
    assert (
        peak <= recurrent_scratch_bytes(mixer, Shard.empty(), tokens, dtype.itemsize, runs_triton) <= 3 * peak
    )
