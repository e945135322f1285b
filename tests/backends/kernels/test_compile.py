"""Compiles each kernel for each supported GPU, as its launcher would, on a machine with no GPU."""

import pytest
import torch

from backends.kernels.interface import AttentionParams, Norm, RopeTable
from backends.kernels.triton import attention, elementwise, rope_and_cache, sampling
from backends.kernels.triton.launch import TritonKernels
from tests.support.compiling import SHARED_MEMORY_BYTES, assert_all_fit, compile_only, kernel_names
from tests.support.kernel_cases import attention_case

# `plain` leaves every option off. The others switch all on: norms, window, cap, and a form of RoPE.
CASES = [
    (torch.bfloat16, 32, 8, 128, "FP16", "plain"),
    *(
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            (torch.float16, 13, 13, 128, "FP8", "plain"),
            (torch.bfloat16, 9, 3, 64, "Q8", "interleaved"),
            (torch.bfloat16, 32, 1, 256, "FP16", "interleaved"),
            (torch.bfloat16, 8, 4, 256, "Q4", "plain"),
            (torch.float16, 8, 8, 96, "Q4", "partial"),
            (torch.float32, 8, 2, 128, "Q8", "plain"),
            (torch.float32, 8, 2, 256, "FP16", "partial"),
        ]
    ),
]


@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
@pytest.mark.parametrize(("dtype", "heads", "kv_heads", "head_dim", "mode", "options"), CASES, ids=str)
def test_every_kernel_compiles_and_fits(
    monkeypatch, capability, dtype, heads, kv_heads, head_dim, mode, options
):
    compiled = compile_only(monkeypatch, capability)
    kernels = TritonKernels(32, SHARED_MEMORY_BYTES[capability], hopper=capability >= 90)
    plain, hidden = options == "plain", torch.empty(2, heads * head_dim, dtype=dtype)
    norm = Norm(torch.empty(heads * head_dim), 1e-5, centered=not plain)
    kernels.add_and_norm(hidden, None, norm)
    kernels.add_and_norm(hidden, hidden, norm)
    kernels.act_and_mul(hidden, "silu" if plain else "gelu_tanh")
    kernels.sample(torch.empty(2, 128256, dtype=dtype), torch.empty(2, dtype=torch.int64), torch.empty(2, 5))
    for sequences in ([(1, 5), (4, 4)], [(1, 5)] * 70 + [(800, 800)], [(800, 9000)]):
        queries, cache, batch = attention_case(sequences, heads, kv_heads, head_dim, dtype, "cpu", mode)
        kernels.paged_attention(
            queries, cache, batch, AttentionParams(0.1) if plain else AttentionParams(0.1, 4096, 50.0)
        )
    qkv = torch.empty(40, heads + 2 * kv_heads, head_dim, dtype=dtype)
    rotary_dim = head_dim * 3 // 4 if options == "partial" else head_dim
    rope = RopeTable(torch.empty(40, head_dim), rotary_dim, interleaved=options == "interleaved")
    kernels.rope_and_cache(qkv, None if plain else norm, rope, batch.device.slot_mapping, cache)
    if mode != "FP16":
        kernels.quantize_and_cache(qkv, batch.device.slot_mapping, cache)

    unused = {"quantize_and_cache"} if mode == "FP16" else set()
    if not (kernels.hopper and plain and mode == "FP16"):
        unused.add("gather")
    assert {kernel.__name__ for kernel, _ in compiled} == kernel_names(
        attention, elementwise, rope_and_cache, sampling
    ) - unused
    assert_all_fit(compiled, capability)
