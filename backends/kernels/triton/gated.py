"""The gate and up projections fused with their activation."""

import triton
import triton.language as tl

from backends.kernels.triton.elementwise import gated_activation
from backends.kernels.triton.overlap import pdl_wait


@triton.jit(do_not_specialize=["num_tokens"])
def gated_gemm(inputs, gate_up, output, num_tokens, N: tl.constexpr, K: tl.constexpr, GELU: tl.constexpr):
    """A persistent Hopper GEMM for the gate and up projections, with the activation as its epilogue.

    The two products never reach memory, which saves time, and also power on a GPU that prefill holds at its
    power limit. The tensors are descriptors, and `gate_up` is [2, N, K].
    """
    BLOCK_M: tl.constexpr = output.block_shape[0]
    BLOCK_N: tl.constexpr = output.block_shape[1]
    BLOCK_K: tl.constexpr = inputs.block_shape[1]
    pdl_wait()
    m_tiles = tl.cdiv(num_tokens, BLOCK_M)
    tiles = m_tiles * tl.cdiv(N, BLOCK_N)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        m, n = tile % m_tiles * BLOCK_M, tile // m_tiles * BLOCK_N
        acc = tl.zeros([BLOCK_M, 2 * BLOCK_N], tl.float32)
        for k in range(0, K, BLOCK_K):
            weights = gate_up.load([0, n, k]).reshape(2 * BLOCK_N, BLOCK_K)
            acc = tl.dot(inputs.load([m, k]), weights.T, acc)
        gate, up = tl.split(tl.permute(tl.reshape(acc, (BLOCK_M, 2, BLOCK_N)), (0, 2, 1)))
        output.store([m, n], gated_activation(gate, up, GELU).to(output.dtype))
