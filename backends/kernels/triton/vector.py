"""Unquantized matrix products: cuBLAS, except for the shapes where a Triton kernel is faster."""

import triton
import triton.language as tl

from backends.kernels.triton.overlap import pdl_wait


@triton.jit
def dense_gemv(inputs, matrix, bias, output, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """One program per row of the matrix. For one token, cuBLAS leaves a tenth of the bandwidth unused."""
    row = tl.program_id(0).to(tl.int64)
    matrix += row * K
    columns = tl.arange(0, BLOCK_K)
    mask = (columns < K) | (K >= BLOCK_K)
    weights = tl.load(matrix + columns, mask, 0.0, eviction_policy="evict_first")
    pdl_wait()
    acc = weights.to(tl.float32) * tl.load(inputs + columns, mask, 0.0).to(tl.float32)
    for start in range(BLOCK_K, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)
        mask = (columns < K) | (K % BLOCK_K == 0)
        weights = tl.load(matrix + columns, mask, 0.0, eviction_policy="evict_first")
        acc += weights.to(tl.float32) * tl.load(inputs + columns, mask, 0.0).to(tl.float32)
    total = tl.sum(acc)
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)
    tl.store(output + row, total)
