"""Products of FP8 weights on FP8 tensor cores. The scales of tokens and of rows are applied at the end."""

import triton
import triton.language as tl

from backends.kernels.triton.elementwise import gated_activation
from backends.kernels.triton.hardware import pdl_wait


@triton.jit(do_not_specialize=["num_tokens"])
def fp8_gemm(
    inputs, input_scales, weights, weight_scales, bias, output, output_stride, num_tokens, rows, width,
    ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One program per tile. With an ACTIVATION, half of a tile's rows are gates, and `rows` counts those."""
    OUTPUT_N: tl.constexpr = BLOCK_N if ACTIVATION is None else BLOCK_N // 2
    m_tiles = tl.cdiv(num_tokens, BLOCK_M)
    tokens = (tl.program_id(0) % m_tiles * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    first, in_tile = tl.program_id(0) // m_tiles * OUTPUT_N, tl.arange(0, BLOCK_N)[None, :]
    row_ids = (tl.minimum(first + in_tile % OUTPUT_N, rows - 1) + in_tile // OUTPUT_N * rows).to(tl.int64)
    pdl_wait()
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, width, BLOCK_K):
        columns = k + tl.arange(0, BLOCK_K)
        tile = tl.load(inputs + tokens * width + columns[None, :], tokens < num_tokens, 0.0)
        acc = tl.dot(tile, tl.load(weights + row_ids * width + columns[:, None]), acc)
    acc *= tl.load(input_scales + tokens, tokens < num_tokens, 0.0) * tl.load(weight_scales + row_ids)
    if bias is not None:
        acc += tl.load(bias + row_ids).to(tl.float32)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.permute(tl.reshape(acc, (BLOCK_M, 2, OUTPUT_N)), (0, 2, 1)))
        acc = gated_activation(gate, up, ACTIVATION)
    output_ids = first + tl.arange(0, OUTPUT_N)[None, :]
    tl.store(output + tokens * output_stride + output_ids, acc, (tokens < num_tokens) & (output_ids < rows))
