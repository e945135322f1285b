"""Programmatic dependent launch: from Hopper on, a kernel may start while those before it still run.

Its launch then costs no time, and it can fetch weights while a small kernel leaves the memory bus idle.
A kernel that is launched with `launch_pdl` must call `await_inputs` in every program, before it touches
anything that a step writes.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

_LINE_BYTES = tl.constexpr(128)
_PREFETCHED_LINES = tl.constexpr(128)  # more get in the way of the loads that are waited for


@triton.jit
def await_inputs():
    """Lets the next kernel start too. That one waits for this one's end, and so for all before it."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(start, size_bytes):
    """Has the first of these bytes brought into L2."""
    if cuda_capability_geq(9):
        places = start.to(tl.int64) + tl.minimum(
            tl.arange(0, _PREFETCHED_LINES) * _LINE_BYTES, size_bytes - 1
        )
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [places], tl.int32, False, 1)
