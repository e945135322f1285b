"""Unquantized matrix products: cuBLAS, except for the shapes where a Triton kernel is faster."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear
from triton.tools.tensor_descriptor import TensorDescriptor

from backends.kernels.triton.elementwise import gated_activation
from backends.kernels.triton.hardware import LARGEST_SHARED_MEMORY_BYTES, next_power_of_two, pdl_wait
from loaders.models.ffn import Activation

_GATED_M, _GATED_N, _GATED_K = 256, 64, 64
_CUBLAS_TILE_ELEMENTS = 128 * 128  # smaller tiles starve the tensor cores
_MIN_SPLIT_K = 8192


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


@triton.jit(do_not_specialize=["num_tokens"])
def gated_gemm(
    inputs, gate_up, output, num_tokens, N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr
):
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
        output.store([m, n], gated_activation(gate, up, ACTIVATION).to(output.dtype))


@dataclass(frozen=True)
class DenseLinearOps:
    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    def linear(self, inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        num_tokens, (rows, columns) = len(inputs), matrix.shape
        if num_tokens == 1:
            return self._gemv(inputs, matrix, bias, inputs.new_empty(1, rows))
        occupancy = num_tokens * rows / (_CUBLAS_TILE_ELEMENTS * self.num_sms)
        is_long_k = columns >= _MIN_SPLIT_K and columns % 16 == 0
        if self.hopper and is_long_k and 0.4 < occupancy <= 0.5 and bias is None:
            # cuBLAS would use only half of the SMs, so split K in two.
            halves = torch.bmm(
                inputs.view(num_tokens, 2, -1).transpose(0, 1), matrix.view(rows, 2, -1).permute(1, 2, 0)
            )
            return halves[0] + halves[1]
        return linear(inputs, matrix, bias)

    def linear_into(self, inputs: Tensor, matrix: Tensor, bias: Tensor | None, output: Tensor) -> None:
        """`output` may be some columns of a wider tensor."""
        if len(inputs) == 1:
            self._gemv(inputs, matrix, bias, output)
            return
        torch.mm(inputs, matrix.T, out=output)
        if bias is not None:
            output += bias

    def _gemv(self, inputs: Tensor, matrix: Tensor, bias: Tensor | None, output: Tensor) -> Tensor:
        rows, columns = matrix.shape
        block = min(4096, next_power_of_two(columns))
        dense_gemv[(rows,)](
            inputs, matrix, bias, output, columns, block,
            num_warps=max(1, block // 512), num_stages=1, launch_pdl=self.hopper,
        )  # fmt: skip
        return output

    def fuses_activation(self, num_tokens: int, gate_up: Tensor) -> bool:
        """The kernel has one tile size, so it is faster only where those tiles keep most SMs busy."""
        intermediate, columns = len(gate_up) // 2, gate_up.shape[1]
        is_supported = self.hopper and self.shared_memory_bytes >= LARGEST_SHARED_MEMORY_BYTES
        if not (is_supported and gate_up.element_size() == 2 and intermediate % 8 == columns % 8 == 0):
            return False
        tiles = _gated_tiles(num_tokens, intermediate)
        fills_tiles = -num_tokens % _GATED_M < num_tokens / 10
        return fills_tiles and -tiles % self.num_sms < tiles / 5

    def gated(self, inputs: Tensor, gate_up: Tensor, activation: Activation) -> Tensor:
        output = inputs.new_empty(len(inputs), len(gate_up) // 2)
        self.gated_into(inputs, gate_up, activation, output)
        return output

    def gated_into(self, inputs: Tensor, gate_up: Tensor, activation: Activation, output: Tensor) -> None:
        """`output` may be some columns of a wider tensor."""
        (num_tokens, columns), intermediate = inputs.shape, len(gate_up) // 2
        describe = TensorDescriptor.from_tensor
        gated_gemm[(min(self.num_sms, _gated_tiles(num_tokens, intermediate)),)](
            describe(inputs, [_GATED_M, _GATED_K]),
            describe(gate_up.view(2, intermediate, columns), [2, _GATED_N, _GATED_K]),
            describe(output, [_GATED_M, _GATED_N]), num_tokens, intermediate, columns,
            activation, num_warps=8, num_stages=4, launch_pdl=True,
        )  # fmt: skip


def _gated_tiles(num_tokens: int, intermediate: int) -> int:
    return math.ceil(num_tokens / _GATED_M) * math.ceil(intermediate / _GATED_N)
