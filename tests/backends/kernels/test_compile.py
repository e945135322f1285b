"""Compiles the kernels for each supported GPU, as their launcher would, on a machine with no GPU."""

from typing import NamedTuple

import pytest
import torch

from backends.engine.batch_builder import dummy_batch
from backends.kernels.batch import Batch
from backends.kernels.interface import AttentionParams, KVCache, Norm, RopeTable
from backends.kernels.triton import (
    attention,
    attention_hopper,
    attention_plan,
    elementwise,
    rope_and_cache,
    sampling,
)
from backends.kernels.triton.launch import TritonKernels
from tests.support.compiling import (
    SHARED_MEMORY_BYTES,
    assert_all_fit,
    compile_only,
    kernel_names,
    spilled_bytes,
)

MAX_SPILLED_BYTES = 256  # A tile that is too large for the registers spills thousands.
FLOATS = torch.empty(16)


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype = torch.bfloat16
    cache_format: str = "FP16"
    params: AttentionParams = AttentionParams(0.1)
    norm: Norm | None = None
    rotary_dim: int = 0
    interleaved: bool = False
    query_scales: torch.Tensor | None = None


QK_NORM, LAYER_NORM = Norm(FLOATS, 1e-5), Norm(FLOATS, 1e-5, centered=True)
CAPPED_WINDOW = AttentionParams(0.1, 4096, 50.0)
GEMMA_4 = Layer(32, 4, 512, norm=QK_NORM._replace(includes_values=True))

# Each layer with the capabilities where it comes closest to a limit. 8.6, 8.9 and 12.0 get the same tiles.
# Float32 gets the same tiles everywhere, and Q4 needs more room than FP8 and Q8.
LAYERS = {
    "Qwen3.5": (Layer(24, 4, 256, norm=QK_NORM, rotary_dim=64), [86, 90]),
    "Gemma 4": (GEMMA_4, [80, 86, 90, 100, 120]),
    "Gemma 4 in Q4": (GEMMA_4._replace(cache_format="Q4"), [89, 90]),
    "Gemma 4 in float32": (GEMMA_4._replace(dtype=torch.float32), [86]),
    "Gemma's images": (
        Layer(32, 16, 256, params=AttentionParams(0.1, 1024, lookahead=FLOATS.int())),
        [86, 90],
    ),
    "gpt-oss": (Layer(64, 8, 64, params=AttentionParams(0.1, 128, sinks=FLOATS)), [90, 120]),
    "one KV head": (Layer(32, 1, 256, params=CAPPED_WINDOW, norm=LAYER_NORM, interleaved=True), [89]),
    "FP8": (Layer(13, 13, 128, torch.float16, "FP8", query_scales=FLOATS), [80, 90]),
    "Q4, heads of 96": (Layer(8, 8, 96, torch.float16, "Q4", CAPPED_WINDOW, LAYER_NORM, 72), [86]),
    "Q8 in float32": (Layer(8, 2, 128, torch.float32, "Q8"), [86]),
}


def kernels_for(capability):
    return TritonKernels(32, SHARED_MEMORY_BYTES[capability], hopper=capability >= 90)


def batch_of(*sizes):
    step = dummy_batch(*sizes)
    return Batch.view(step, torch.frombuffer(bytearray(step.data), dtype=torch.int32))


def empty_cache(layer):
    shape = (2, 1, layer.kv_heads, 16, layer.head_dim)
    if layer.cache_format == "FP16":
        return KVCache("FP16", *torch.empty(shape, dtype=layer.dtype))
    return KVCache(layer.cache_format, *torch.empty(shape, dtype=torch.uint8), *torch.empty(shape[:-1]))


def run_layer(kernels, layer):
    """The steps have small and large batches of decodes, and short, long and split prefills."""
    cache = empty_cache(layer)
    rope = RopeTable(FLOATS, layer.rotary_dim or layer.head_dim, layer.interleaved, layer.query_scales)
    for batch in (batch_of(1, 4), batch_of(70, 800), batch_of(0, 2, 60000)):
        shape = batch.step.num_tokens, layer.heads + 2 * layer.kv_heads, layer.head_dim
        qkv = torch.empty(shape, dtype=layer.dtype)
        kernels.rope_and_cache(qkv, layer.norm, rope, batch.device.slot_mapping, cache)
        if layer.cache_format != "FP16":
            kernels.quantize_and_cache(qkv, batch.device.slot_mapping, cache)
        kernels.paged_attention(qkv[:, : layer.heads], cache, batch, layer.params)


def assert_all_fit_in_registers(compiled):
    for binary in {binary for _, binary in compiled}:
        assert spilled_bytes(binary) <= MAX_SPILLED_BYTES, binary.name


@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
def test_every_kernel_compiles_and_fits(monkeypatch, capability):
    compiled, kernels = compile_only(monkeypatch, capability), kernels_for(capability)
    hidden, quantized = torch.empty(2, 4096, dtype=torch.bfloat16), Layer(32, 8, 128, cache_format="Q8")
    kernels.add_and_norm(hidden, hidden, Norm(FLOATS, 1e-5))
    kernels.act_and_mul(hidden, "silu")
    kernels.gate_output(hidden, hidden, "sigmoid")
    kernels.weighted_squares(hidden.new_empty(2, 64, 128), FLOATS)
    kernels.sample(hidden.new_empty(2, 128256), torch.empty(2, dtype=torch.int64), torch.empty(2, 5))
    kernels.quantize_and_cache(
        hidden.new_empty(1, 48, 128), batch_of(1).device.slot_mapping, empty_cache(quantized)
    )
    run_layer(kernels, Layer(32, 8, 128))
    modules = attention, attention_hopper, attention_plan, elementwise, rope_and_cache, sampling
    helpers = {"accumulate", "initial_state", "load_item", "load_members", "prefill_keys", "store_results"}
    unused = {"quantize_fp8", "prefill" if capability == 90 else "prefill_with_tma"}  # FP8 has its own test.
    expected = kernel_names(*modules) - helpers - unused
    assert {kernel.__name__ for kernel, _ in compiled} == expected
    assert_all_fit(compiled, capability)
    assert_all_fit_in_registers(compiled)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_other_options_compile(monkeypatch, dtype):
    compiled, kernels = compile_only(monkeypatch, 90), kernels_for(90)
    hidden, layer = torch.empty(1, 128, dtype=dtype), Layer(2, 1, 64, dtype)
    queries, batch = hidden.view(1, 2, 64), batch_of(1)
    kernels.add_and_norm(hidden, None, LAYER_NORM)
    kernels.act_and_mul(hidden, "gelu_tanh")
    kernels.act_and_mul(hidden, "clamped_swiglu")
    kernels.gate_output(hidden, hidden[:, :2], "softplus")
    kernels.sample(hidden, torch.empty(1, dtype=torch.int64), torch.empty(1, 5))
    kernels.rope_and_cache(queries, GEMMA_4.norm, RopeTable(FLOATS, 64), batch.device.slot_mapping, None)
    kernels.paged_attention(queries, empty_cache(layer), batch, AttentionParams(0.1, 0, 0.0, FLOATS, 1))
    assert len(compiled) == 9
    assert_all_fit(compiled, 90)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "capability"),
    [(name, each) for name, (_, capabilities) in LAYERS.items() for each in capabilities],
)
def test_every_tile_size_fits(monkeypatch, name, capability):
    compiled = compile_only(monkeypatch, capability)
    run_layer(kernels_for(capability), LAYERS[name][0])
    assert_all_fit(compiled, capability)
    assert_all_fit_in_registers(compiled)
