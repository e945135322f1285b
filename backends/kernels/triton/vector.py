"""One row of inputs times a dense matrix, for which cuBLAS's tiles leave a tenth of the bandwidth unused."""

import triton
import triton.language as tl

from backends.kernels.triton.overlap import await_inputs


@triton.jit
def multiply_vector(inputs, matrix, bias, output, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """One program per row of the matrix."""
    row = tl.program_id(0).to(tl.int64)
    matrix += row * COLUMNS
    columns = tl.arange(0, BLOCK)
    inside = (columns < COLUMNS) | (COLUMNS >= BLOCK)
    weights = tl.load(matrix + columns, inside, 0.0, eviction_policy="evict_first")
    await_inputs()
    sums = weights.to(tl.float32) * tl.load(inputs + columns, inside, 0.0).to(tl.float32)
    for start in range(BLOCK, COLUMNS, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = (columns < COLUMNS) | (COLUMNS % BLOCK == 0)
        weights = tl.load(matrix + columns, inside, 0.0, eviction_policy="evict_first")
        sums += weights.to(tl.float32) * tl.load(inputs + columns, inside, 0.0).to(tl.float32)
    total = tl.sum(sums)
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)
    tl.store(output + row, total)
