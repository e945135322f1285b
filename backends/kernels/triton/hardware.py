"""The features of GPU generations that the kernels and their launchers depend on."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

MIN_DOT_SIZE = 16
LARGE_SHARED_MEMORY_BYTES = 160 * 1024  # consumer GPUs and the A10 have about 100 KB
LARGEST_SHARED_MEMORY_BYTES = 227 * 1024  # as the H100 has
_LINE_BYTES = tl.constexpr(128)
_PREFETCHED_LINES = tl.constexpr(128)  # more would delay the loads that are needed now


def next_power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def padded(size: int) -> int:
    """Returns the side of the smallest tile that holds this many elements and that `tl.dot` takes."""
    return max(MIN_DOT_SIZE, next_power_of_two(size))


def gemv_warps(row_size: int, pass_size: int) -> int:
    """Returns the most warps, up to 4, that can share a row with few idle lanes in their last pass.

    `pass_size` is how much of the row one warp takes in a pass, in the same unit as `row_size`.
    """
    warps = 4
    while warps > 1 and -row_size % (warps * pass_size) > row_size // 6:
        warps //= 2
    return warps


@triton.constexpr_function
def uses_wgmma():
    """Only Hopper has these asynchronous tensor core instructions."""
    return cuda_capability_geq(9) and not cuda_capability_geq(10)


@triton.jit
def pdl_wait():
    """Waits for the previous kernel, and lets the next one start (programmatic dependent launch).

    From Hopper on, a kernel launched with `launch_pdl` may start while earlier ones still run. That hides its
    launch, and lets it fetch weights early. Every program of such a kernel must call this before it touches
    anything that a step writes.
    """
    if cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(start, size_bytes):
    """Prefetches the start of this range into L2."""
    offsets = tl.minimum(tl.arange(0, _PREFETCHED_LINES) * _LINE_BYTES, size_bytes - 1)
    prefetch_lines(start.to(tl.int64) + offsets)


@triton.jit
def prefetch_lines(addresses):
    if cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [addresses.to(tl.int64)], tl.int32, False, 1
        )
