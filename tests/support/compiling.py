"""Makes Triton compile for a given compute capability, and launch nothing."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

# The most shared memory that a block may ask for, from the CUDA C++ Programming Guide's table.
SHARED_MEMORY_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def compile_only(monkeypatch, capability):
    """Returns a list, to which each later launch adds (kernel, binary)."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"pretend {capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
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
