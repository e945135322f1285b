"""Makes Triton compile for a given compute capability, and launch nothing."""

import re
import subprocess
import tempfile
from functools import lru_cache
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from backends.kernels.interface import AttentionParams, Norm, RopeTable
from backends.kernels.triton import attention, elementwise, rope_and_cache, sampling
from backends.kernels.triton.launch import TritonKernels
from tests.support.kernel_cases import attention_case

# The most shared memory that a block may ask for, from the CUDA C++ Programming Guide's table.
SHARED_MEMORY_BYTES = {
    capability: kib * 1024
    for capability, kib in {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}
TENSOR_MEMORY_COLUMNS = 512  # where 10.0 keeps the accumulators of matrix products

_attention_case = lru_cache(3)(attention_case)  # each case is compiled for every capability in turn


def compile_only(monkeypatch, capability):
    """Returns a list, to which each later launch adds (kernel, binary)."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"pretend {capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")  # It only costs time here.
    compiled, run = [], triton.JITFunction.run

    def compile_kernel(kernel, *arguments, warmup, **options):
        compiled.append((kernel, run(kernel, *arguments, warmup=True, **options)))

    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    return compiled


def kernel_names(*modules):
    return {
        name
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction)
        and value.__module__ == module.__name__
        and name[0] != "_"
        and name != "gated_activation"
    }


def assert_all_fit(compiled, capability):
    for kernel, binary in compiled:
        assert binary.metadata.target.arch == capability and binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_MEMORY_BYTES[capability], kernel.__name__
        assert (binary.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, kernel.__name__


def spilled_bytes(binary):
    """Returns the size of a thread's stack, which holds the values that did not fit in its registers."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def assert_kernels_compile(monkeypatch, capability, dtype, heads, kv_heads, head_dim, mode, options):
    """With `options` other than "plain", norms, a window, a soft cap and that form of RoPE are all on."""
    compiled = compile_only(monkeypatch, capability)
    kernels = TritonKernels(32, SHARED_MEMORY_BYTES[capability], hopper=capability >= 90)
    plain, hidden = options == "plain", torch.empty(2, heads * head_dim, dtype=dtype)
    norm = Norm(torch.empty(heads * head_dim), 1e-5, centered=not plain)
    kernels.add_and_norm(hidden, None, norm)
    kernels.add_and_norm(hidden, hidden, norm)
    kernels.act_and_mul(hidden, "silu" if plain else "gelu_tanh")
    kernels.sample(torch.empty(2, 128256, dtype=dtype), torch.empty(2, dtype=torch.int64), torch.empty(2, 5))
    for sequences in (((1, 5), (4, 4)), ((1, 5),) * 70 + ((800, 800),), ((800, 9000),)):
        queries, cache, batch = _attention_case(sequences, heads, kv_heads, head_dim, dtype, "cpu", mode)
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
