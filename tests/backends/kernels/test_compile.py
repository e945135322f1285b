"""Compiles each kernel for each supported GPU, as its launcher would, on a machine with no GPU."""

import pytest
import torch

from tests.support.compiling import SHARED_MEMORY_BYTES, assert_kernels_compile

# The dtype, query heads, KV heads, head_dim, cache format and options.
CASES = [
    (torch.bfloat16, 32, 8, 128, "FP16", "plain"),
    pytest.param((torch.bfloat16, 32, 1, 256, "FP16", "interleaved"), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_kernel_compiles_and_fits(monkeypatch, capability, case):
    assert_kernels_compile(monkeypatch, capability, *case)
