"""Compiles each kernel for each supported GPU in float32, which has its own tile sizes."""

import pytest
import torch

from tests.support.compiling import SHARED_MEMORY_BYTES, assert_kernels_compile

# The dtype, query heads, KV heads, head_dim, cache format and options.
CASES = [
    (torch.float32, 8, 2, 128, "Q8", "plain"),
    (torch.float32, 8, 2, 256, "FP16", "partial"),
]


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_kernel_compiles_and_fits(monkeypatch, capability, case):
    assert_kernels_compile(monkeypatch, capability, *case)
