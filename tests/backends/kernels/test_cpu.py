"""The CPU's fast paths against the reference kernels."""

import pytest
import torch
from torch.testing import assert_close

from backends.kernels import cpu
from backends.kernels.interface import AttentionParams, KVCache, Norm, RopeTable
from backends.kernels.reference import ReferenceKernels
from tests.support.kernel_cases import attention_case

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setattr(cpu, "MAX_TOKENS", 0)
    torch.manual_seed(0)
    return ReferenceKernels()


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("centered", [False, True])
def test_add_and_norm_even_of_zeros_and_overflows(reference, adds, centered):
    hidden, update = 1 + 3 * torch.randn(2, 5, 576)
    hidden[1], update[1], hidden[2, 0], hidden[3, 0] = 0, 0, torch.inf, 1e30
    rest, expected_hidden = (update if adds else None, Norm(torch.randn(576), 1e-5, centered)), hidden.clone()
    expected = reference.add_and_norm(expected_hidden, *rest)
    assert_close(cpu.add_and_norm(hidden, *rest), expected, equal_nan=True)
    assert_close(hidden, expected_hidden)


@pytest.mark.parametrize("cache_format", ["FP16", "Q8", None])
@pytest.mark.parametrize("rotary_dim", [20, 12])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("form", ["plain", "normed", "normed values and scaled queries"])
def test_rope_and_cache(reference, cache_format, rotary_dim, interleaved, form):
    qkv, angles, cache = torch.randn(5, 11, 20), 7 * torch.rand(5, 10), torch.zeros(2, 3, 2, 16, 20)
    qkv[1, 0] = torch.inf
    scales = 1 + torch.rand(5) if "scaled" in form else None
    rope = RopeTable(torch.cat([angles.cos(), angles.sin()], dim=1), rotary_dim, interleaved, scales)
    weight = torch.randn(6 if cache_format else 8, 20)
    norm = None if form == "plain" else Norm(weight, 1e-5, includes_values="values" in form)
    slot_mapping = torch.tensor([47, -1, 0, 16, 21], dtype=torch.int32)
    expected, expected_cache = qkv.clone(), cache.clone()
    for kernels, projected, halves in ((reference, expected, expected_cache), (cpu, qkv, cache)):
        kv_cache = KVCache(cache_format, *halves) if cache_format else None
        kernels.rope_and_cache(projected[:, :8], norm, rope, slot_mapping, kv_cache)
    assert_close(qkv, expected, equal_nan=True)
    assert_close(cache, expected_cache)


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (3, 1), (2, 2)])
@pytest.mark.parametrize(("window", "first_position"), [(0, 0), (1, 0), (16, 0), (70, 0), (0, 1), (70, 17)])
def test_paged_attention(reference, heads, kv_heads, window, first_position):
    sequences = [(1, length) for length in (300, 1, 16, 17, 32, 130, 0)]
    case = (
        *attention_case(sequences, heads, kv_heads, 20, torch.float32, "cpu", "FP16", window, first_position),
        AttentionParams(0.2, window, first_position=first_position),
    )
    assert_close(cpu.paged_attention(*case), reference.paged_attention(*case))
