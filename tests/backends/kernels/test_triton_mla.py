"""MLA's Triton kernels against their float32 references, on the GPU or else in Triton's interpreter."""

import pytest
import torch

from backends.kernels.interface import AttentionParams, KVCache, Norm, RopeTable
from backends.kernels.reference import gather_kv
from backends.kernels.triton import mla
from backends.kernels.triton.launch import TritonKernels
from tests.backends.kernels.test_compile import assert_all_fit_in_registers, batch_of, kernels_for
from tests.backends.kernels.test_triton_kernels import (
    DTYPES,
    ON_GPU,
    REFERENCE,
    SEQUENCES,
    SLOT_MAPPING,
    assert_close,
)
from tests.support.compiling import assert_all_fit, compile_only, kernel_names
from tests.support.interpreter import INTERPRETED, run_interpreted
from tests.support.kernel_cases import attention_case

# Heads, the latent and the RoPE key. The first two are those of GLM-4.7-Flash and Mistral 4.
SHAPES = [(20, 512, 64), (32, 256, 64), (3, 40, 12)] if ON_GPU else [(17, 40, 12)]


def test_in_the_interpreter():
    run_interpreted(f"{__file__}::TestKernels")


test_in_the_interpreter.__test__ = not ON_GPU


def zeroed_cache(cache_format, latent_dim, rope_dim, dtype, device="cpu"):
    shape, is_quantized = (3, 1, 16), cache_format != "FP16"
    widths = (width // (2 if cache_format == "Q4" else 1) for width in (rope_dim, latent_dim))
    codes = (torch.zeros(*shape, width, dtype=torch.uint8 if is_quantized else dtype) for width in widths)
    scales = torch.zeros(2 * is_quantized, *shape)
    return KVCache(cache_format, *(tensor.to(device) for tensor in (*codes, *scales)))


def write_latents(kernels, projected, norms, rope, slot_mapping, cache):
    queries = kernels.norm_and_cache_latent(projected, *norms, rope, slot_mapping, cache)
    if cache.format != "FP16":
        latents, keys, _ = projected.tensor_split((len(norms[0].weight), -queries.shape[1]), 1)
        kernels.quantize_and_cache_latent(keys, latents, slot_mapping, cache)
    return queries


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "latent_dim", "rope_dim"), SHAPES)
class TestKernels:
    __test__ = ON_GPU or INTERPRETED

    @pytest.fixture
    def kernels(self):
        torch.manual_seed(0)
        if not ON_GPU:
            return TritonKernels(4, 99 * 1024)
        gpu = torch.cuda.get_device_properties(0)
        return TritonKernels(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.major >= 9)

    @pytest.mark.parametrize(
        ("mode", "has_query_norm", "interleaved"),
        [("FP16", True, True), ("FP16", False, False), ("Q8", True, True)],
    )
    def test_norm_and_cache_latent(
        self, kernels, device, dtype, heads, latent_dim, rope_dim, mode, has_query_norm, interleaved
    ):
        projected = (3 * torch.randn(5, latent_dim + rope_dim + 8 * heads)).to(device, dtype)
        latent_norm, query_norm = (
            Norm(torch.randn(size).to(device), 1e-6) for size in (latent_dim, 8 * heads)
        )
        rope = RopeTable(
            torch.randn(5, 3 * rope_dim).to(device), rope_dim, interleaved, torch.rand(5).to(device)
        )
        shared = (
            (latent_norm, query_norm if has_query_norm else None),
            rope,
            torch.tensor(SLOT_MAPPING).int().to(device),
        )
        ours, theirs = (
            zeroed_cache(mode, latent_dim, rope_dim, own, device) for own in (dtype, torch.float32)
        )
        expected = write_latents(REFERENCE, projected.float().clone(), *shared, theirs)
        assert_close(write_latents(kernels, projected, *shared, ours), expected)
        blocks = torch.arange(3, device=device)
        for result, exact in zip(
            *(gather_kv(each, blocks, torch.float32) for each in (ours, theirs)), strict=True
        ):
            assert (result - exact).norm() < 0.02 * exact.norm()

    @pytest.mark.parametrize(
        ("case", "mode", "first_position"),
        [
            *((case, "FP16", 0) for case in ("one decode", "decodes with padding", "mixed")),
            *([("shared prefixes", "FP16", 0)] if ON_GPU else []),
            *(("short decodes", mode, 1) for mode in ("FP16", "FP8", "Q4")),
        ],
    )
    def test_latent_attention(
        self, kernels, device, dtype, heads, latent_dim, rope_dim, case, mode, first_position
    ):
        (rope_queries, keys, batch), (latent_queries, latents, _) = (
            attention_case(SEQUENCES[case], heads, 1, size, dtype, device, mode, 0, first_position)
            for size in (rope_dim, latent_dim)
        )
        cache = latents._replace(keys=keys.keys, key_scales=keys.key_scales)
        queries = [each[: batch.step.num_decodes] for each in (rope_queries, latent_queries)]
        params = AttentionParams(latent_dim**-0.5, first_position=first_position)
        expected = REFERENCE.latent_attention(*(each.float() for each in queries), cache, batch, params)
        assert_close(kernels.latent_attention(*queries, cache, batch, params), expected)


@pytest.mark.parametrize(
    ("capability", "dtype", "mode"),
    [
        (86, torch.bfloat16, "FP16"),
        *(pytest.param(each, torch.bfloat16, "FP16", marks=pytest.mark.slow) for each in (80, 90, 120)),
        pytest.param(89, torch.float16, "Q4", marks=pytest.mark.slow),
        pytest.param(86, torch.float32, "FP16", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_kernels_compile_and_fit(monkeypatch, capability, dtype, mode):
    compiled, kernels, batch = compile_only(monkeypatch, capability), kernels_for(capability), batch_of(2)
    cache, norms = zeroed_cache(mode, 512, 64, dtype), [Norm(torch.empty(size), 1e-6) for size in (512, 768)]
    projected, rope = torch.empty(2, 1344, dtype=dtype), RopeTable(torch.empty(2, 256), 64, True)
    write_latents(kernels, projected, norms, rope, batch.device.slot_mapping, cache)
    queries = (torch.empty(2, 20, size, dtype=dtype) for size in (64, 512))
    kernels.latent_attention(*queries, cache, batch, AttentionParams(0.1))
    assert {kernel.__name__ for kernel, _ in compiled} >= kernel_names(mla)
    assert_all_fit(compiled, capability)
    assert_all_fit_in_registers(compiled)
