"""Compiles each kernel for each supported GPU, with each quantized KV cache format."""

import pytest
import torch

from tests.support.compiling import SHARED_MEMORY_BYTES, assert_kernels_compile

# The dtype, query heads, KV heads, head_dim, cache format and options.
CASES = [
    (torch.float16, 13, 13, 128, "FP8", "plain"),
    (torch.bfloat16, 9, 3, 64, "Q8", "interleaved"),
    (torch.bfloat16, 8, 4, 256, "Q4", "plain"),
    (torch.float16, 8, 8, 96, "Q4", "partial"),
]


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_kernel_compiles_and_fits(monkeypatch, capability, case):
    assert_kernels_compile(monkeypatch, capability, *case)
