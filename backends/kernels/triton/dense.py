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

DENSE_TOKEN_TILES = 16, 32  # of `dense_gemm`
_TILE_ROWS, _TILE_COLUMNS = 64, 128
_MIN_GEMM_ROWS = 2048  # with fewer, its programs have too few bytes in flight
_MAX_GEMV_PROGRAMS = 1024  # for several tokens
_GATED_M, _GATED_N, _GATED_K = 256, 64, 64
_CUBLAS_TILE_ELEMENTS = 128 * 128  # smaller tiles starve the tensor cores
_MIN_SPLIT_K = 8192


@triton.jit(do_not_specialize=["output_stride"])
def dense_gemv(inputs, matrix, bias, output, output_stride, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """One program per matrix row and token. For one token, cuBLAS leaves a tenth of the bandwidth unused."""
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1)
    matrix += row * K
    inputs += token * K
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
    tl.store(output + token * output_stride + row, total)


@triton.jit(do_not_specialize=["output_stride", "num_tokens", "num_outputs", "program_outputs"])
def dense_gemm(
    inputs, matrix, bias, output, output_stride, num_tokens, num_outputs, program_outputs, num_columns,
    ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A product for a few tokens. The matrix is the left operand, whose tiles must have 64 rows on Hopper.

    A program may use only a part of its tile, so that every SM reads the same share of the matrix. With an
    activation, the matrix is the gate's rows and then the up projection's, and a tile takes them in turn.
    """
    PARTS: tl.constexpr = 1 if ACTIVATION is None else 2
    first = tl.program_id(0) * program_outputs
    count = tl.minimum(program_outputs, num_outputs - first)
    lanes, tokens = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_M)[:, None]
    columns = tl.arange(0, BLOCK_K)[None, :]
    matrix += (lanes % PARTS * num_outputs + first + lanes // PARTS).to(tl.int64) * num_columns + columns
    inputs += tokens * num_columns + columns
    pdl_wait()
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for start in range(0, num_columns, BLOCK_K):
        in_row = columns < num_columns - start
        weights = tl.load(
            matrix + start, in_row & (lanes < PARTS * count), 0.0, eviction_policy="evict_first"
        )
        acc = tl.dot(weights, tl.load(inputs + start, in_row & (tokens < num_tokens), 0.0).T, acc)
    results, outputs = acc.T, tl.arange(0, BLOCK_N // PARTS)[None, :]
    if ACTIVATION is not None:
        gate, up = tl.split(results.reshape(BLOCK_M, BLOCK_N // 2, 2))
        results = gated_activation(gate, up, ACTIVATION)
    if bias is not None:
        results += tl.load(bias + first + outputs, outputs < count, 0.0).to(tl.float32)
    tl.store(
        output + tokens * output_stride + first + outputs, results, (tokens < num_tokens) & (outputs < count)
    )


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
        if self._uses_gemv(num_tokens, matrix) or self._uses_gemm(num_tokens, matrix):
            self.linear_into(inputs, matrix, bias, output := inputs.new_empty(num_tokens, rows))
            return output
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
        if self._uses_gemv(len(inputs), matrix):
            self._gemv(inputs.contiguous(), matrix, bias, output)
        elif self._uses_gemm(len(inputs), matrix):
            self._gemm(inputs.contiguous(), matrix, bias, output, None)
        else:
            torch.mm(inputs, matrix.T, out=output)
            if bias is not None:
                output += bias

    def _uses_gemv(self, num_tokens: int, matrix: Tensor) -> bool:
        """A small matrix stays in L2, so each token can read it again."""
        return num_tokens == 1 or 0 < num_tokens * len(matrix) <= _MAX_GEMV_PROGRAMS

    def _uses_gemm(self, num_tokens: int, matrix: Tensor) -> bool:
        rows, columns = matrix.shape
        is_suitable = rows >= _MIN_GEMM_ROWS and columns > 0 and columns % 16 == 0
        return 1 < num_tokens <= DENSE_TOKEN_TILES[-1] and is_suitable and self._has_fast_paths(matrix)

    def _has_fast_paths(self, matrix: Tensor) -> bool:
        is_large_gpu = self.hopper and self.shared_memory_bytes >= LARGEST_SHARED_MEMORY_BYTES
        return is_large_gpu and matrix.element_size() == 2

    def _gemv(self, inputs: Tensor, matrix: Tensor, bias: Tensor | None, output: Tensor) -> None:
        rows, columns = matrix.shape
        block = min(4096, next_power_of_two(columns))
        dense_gemv[(rows, len(inputs))](
            inputs, matrix, bias, output, output.stride(0), columns, block,
            num_warps=max(1, block // 512), num_stages=1, launch_pdl=self.hopper,
        )  # fmt: skip

    def _gemm(
        self,
        inputs: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        output: Tensor,
        activation: Activation | None,
    ) -> None:
        num_tokens, num_outputs = output.shape
        waves = math.ceil(len(matrix) / (_TILE_ROWS * self.num_sms))
        program_outputs = math.ceil(num_outputs / (waves * self.num_sms))
        tile_tokens = next(size for size in DENSE_TOKEN_TILES if num_tokens <= size)
        dense_gemm[(math.ceil(num_outputs / program_outputs),)](
            inputs, matrix, bias, output, output.stride(0), num_tokens, num_outputs, program_outputs,
            matrix.shape[1], activation, tile_tokens, _TILE_ROWS, _TILE_COLUMNS,
            num_warps=4, num_stages=8, launch_pdl=True,
        )  # fmt: skip

    def fuses_activation(self, num_tokens: int, gate_up: Tensor) -> bool:
        """`gated_gemm` has one tile size, so it is faster only where those tiles keep most SMs busy."""
        if self._uses_gemm(num_tokens, gate_up):
            return True
        intermediate, columns = len(gate_up) // 2, gate_up.shape[1]
        if not (self._has_fast_paths(gate_up) and intermediate % 8 == columns % 8 == 0):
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
        if self._uses_gemm(num_tokens, gate_up):
            self._gemm(inputs.contiguous(), gate_up, None, output, activation)
            return
        describe = TensorDescriptor.from_tensor
        gated_gemm[(min(self.num_sms, _gated_tiles(num_tokens, intermediate)),)](
            describe(inputs, [_GATED_M, _GATED_K]),
            describe(gate_up.view(2, intermediate, columns), [2, _GATED_N, _GATED_K]),
            describe(output, [_GATED_M, _GATED_N]), num_tokens, intermediate, columns,
            activation, num_warps=8, num_stages=4, launch_pdl=True,
        )  # fmt: skip


def _gated_tiles(num_tokens: int, intermediate: int) -> int:
    return math.ceil(num_tokens / _GATED_M) * math.ceil(intermediate / _GATED_N)
