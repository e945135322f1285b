"""Compiles the kernels of Gated DeltaNet and Mamba2, as their launchers would, on a machine with no GPU."""

import pytest
import torch

from backends.kernels.triton import delta_net_kernels, mamba2_kernels, recurrent_kernels
from backends.kernels.triton.launch import TritonKernels
from loaders.models.mixers import GatedDeltaNet, Mamba2
from tests.support.compiling import (
    SHARED_MEMORY_BYTES,
    assert_all_fit,
    compile_only,
    kernel_names,
    spilled_bytes,
)
from tests.support.delta_net_cases import (
    NEMOTRON_30B,
    QWEN_27B,
    Seq,
    describe,
    make_batch,
    make_cache,
    make_params,
    make_projected,
    run_layer,
)

LARGEST = GatedDeltaNet(1, 1, 256, 256, 8), Mamba2(1, 16, 256, 256, 8)
# For a larger stack than this, CUDA takes more memory for every thread, which no plan counts.
RESERVED_STACK_BYTES = 1024
# The capability, layer and dtype, and the most bytes that a thread may spill.
CASES = [
    *((capability, QWEN_27B, torch.bfloat16, 192) for capability in SHARED_MEMORY_BYTES),
    *((capability, NEMOTRON_30B, torch.bfloat16, 192) for capability in SHARED_MEMORY_BYTES),
    *(
        pytest.param(86, mixer, dtype, RESERVED_STACK_BYTES, marks=pytest.mark.slow)
        for mixer in LARGEST
        for dtype in (torch.float16, torch.float32)
    ),
]


def launch(mixer, dtype, sequences, capability):
    batch, cache = make_batch(sequences), make_cache(mixer, 1, dtype=dtype)
    projected = make_projected(mixer, batch.step.num_tokens, dtype)
    kernels = TritonKernels(1, SHARED_MEMORY_BYTES[capability], capability >= 90)
    run_layer(kernels, projected, make_params(mixer), cache, batch)


@pytest.mark.parametrize(("capability", "mixer", "dtype", "max_spilled_bytes"), CASES, ids=describe)
def test_one_decode_and_one_prefill_compile_every_kernel(
    monkeypatch, capability, mixer, dtype, max_spilled_bytes
):
    compiled = compile_only(monkeypatch, capability)
    for num_tokens in (1, 8):
        launch(mixer, dtype, [Seq(num_tokens, 0, 0)], capability)
    own = mamba2_kernels if isinstance(mixer, Mamba2) else delta_net_kernels
    assert {kernel.__name__ for kernel, _ in compiled} == kernel_names(own, recurrent_kernels)
    assert_all_fit(compiled, capability)
    spilled = {kernel.__name__: spilled_bytes(binary) for kernel, binary in compiled}
    assert max(spilled.values()) <= max_spilled_bytes, spilled

    warmed_up = {binary.hash for _, binary in compiled}
    for num_decodes, num_prefills in ((1, 1), (3, 2), (16, 3)):
        sequences = [Seq(1, 0, 0)] * num_decodes + [Seq(48, 0, 0, ((5, 0),))] * num_prefills
        launch(mixer, dtype, sequences, capability)
    assert {binary.hash for _, binary in compiled} == warmed_up
