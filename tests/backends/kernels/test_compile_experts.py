"""Compiles the experts' kernels for each supported GPU, as their launcher would, on a machine with no GPU."""

from itertools import product

import pytest
import torch

from backends.kernels.interface import Experts, ExpertWeights, SharedExpert
from backends.kernels.triton import expert_kernels
from backends.kernels.triton.linear import warm_up_token_counts
from loaders.models.ffn import MoE, Scoring
from loaders.models.mixers import Attention
from loaders.models.spec import LayerSpec, ModelSpec
from tests.backends.kernels.test_compile_linear import empty, linear_ops
from tests.support.compiling import SHARED_MEMORY_BYTES, assert_all_fit, compile_only, kernel_names

ALL_TOKEN_COUNTS = (1, 16, 32, 64, 256)


def run_experts(ops, name, dtype, tokens, count=4, **routing):
    inputs, biases = torch.empty(tokens, 1024, dtype=dtype), torch.empty(count, 2048, dtype=dtype)
    stacks = (empty(name, dtype, count, rows, 1024) for rows in (2048, 1024))
    experts = Experts(ExpertWeights(*stacks, count, 0, biases, biases[:, :1024]), "silu", 2, True, **routing)
    ops.moe(inputs, torch.empty(tokens, count, dtype=dtype), experts, SharedExpert(inputs, inputs[:1]))


@pytest.mark.parametrize(
    "capability",
    [pytest.param(item, marks=() if item in (86, 90) else pytest.mark.slow) for item in SHARED_MEMORY_BYTES],
)
def test_every_kernel_compiles(monkeypatch, capability):
    compiled = compile_only(monkeypatch, capability)
    sigmoid = {"scoring": Scoring("sigmoid", 2, 1, 2.5, 30.0), "correction_bias": torch.empty(4)}
    for tokens, routing in product((1, 16), ({}, sigmoid)):
        run_experts(linear_ops(capability), "mxfp4", torch.bfloat16, tokens, **routing)
    assert {kernel.__name__ for kernel, _ in compiled} == kernel_names(expert_kernels) | {
        "route",
        "sort_pairs",
    }
    assert_all_fit(compiled, capability)
    for kernel, binary in compiled:
        if kernel.__name__ in ("expert_gemv", "grouped_gemm"):
            lines = [line for line in binary.asm["ptx"].splitlines() if "ex2." not in line]
            assert not any(".ftz" in line for line in lines), "codes are subnormal numbers"


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 90, 100, 120])  # 8.9 gets the code and the memory of 8.6
@pytest.mark.parametrize(
    ("name", "dtype", "token_counts"),
    [
        ("dense", torch.bfloat16, ALL_TOKEN_COUNTS),
        ("dense", torch.float32, (16, 256)),
        ("int4", torch.bfloat16, ALL_TOKEN_COUNTS),
        ("mxfp4", torch.bfloat16, (400,)),
    ],
    ids=str,
)
def test_every_tile_size_fits_in_shared_memory(monkeypatch, capability, name, dtype, token_counts):
    compiled = compile_only(monkeypatch, capability)
    for tokens in token_counts:
        run_experts(linear_ops(capability), name, dtype, tokens)
    assert_all_fit(compiled, capability)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("int4", 16), ("dense", 32), ("mxfp4", 4)], ids=str)
def test_no_batch_size_compiles_a_kernel_after_warm_up(monkeypatch, name, count):
    compiled, ops = compile_only(monkeypatch, 90), linear_ops(90)
    layer = LayerSpec(Attention(8, 8, 128, 1.0), MoE(count, 2, 1024))
    for tokens in warm_up_token_counts(ModelSpec("mixtral", (layer,), 1024, 32, 64), 600):
        run_experts(ops, name, torch.bfloat16, tokens, count)
    warm = {binary.hash for _, binary in compiled}
    for tokens in range(1, 601):
        run_experts(ops, name, torch.bfloat16, tokens, count)
    assert {binary.hash for _, binary in compiled} == warm
