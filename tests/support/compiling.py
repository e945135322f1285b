"""Makes Triton compile for a given compute capability, and launch nothing."""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

# The most shared memory that a block may ask for, from the CUDA C++ Programming Guide's table.
SHARED_MEMORY_BYTES = {
    capability: kib * 1024
    for capability, kib in {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}
TENSOR_MEMORY_COLUMNS = 512  # where 10.0 keeps the accumulators of matrix products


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
    """Leaves out the functions that kernels call."""
    sources = {
        name: value.src
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, triton.JITFunction) and value.__module__ == module.__name__
    }
    called = {name for source in sources.values() for name in re.findall(r"(?<!def)[ (](\w+)\(", source)}
    return {name for name in sources if name[0] != "_"} - called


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
