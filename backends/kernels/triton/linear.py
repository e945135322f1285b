"""Chooses a kernel and tile sizes for each matrix product, and launches it.

Nothing here synchronizes with the GPU or takes a shape from its data, so CUDA graphs can capture all of it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backends.kernels.linear import dequantize_and_matmul
from backends.kernels.triton import matmul, routing
from backends.kernels.triton.dense import DenseLinearOps
from backends.kernels.triton.hardware import LARGE_SHARED_MEMORY_BYTES
from backends.quantization.packed import Matrix, PackedMatrix
from loaders.models.spec import Activation, ModelSpec
from loaders.planner.matrix_memory import (
    CUBLAS_DEQUANT_ELEMENTS,
    MAX_FUSED_ROWS,
    MAX_TILE_ROWS,
    SPLIT_K_ELEMENTS,
    TILE_COLUMNS,
    Packing,
)

_INPUT_TILES = (16, 32, 64, MAX_TILE_ROWS)
_BLOCK = 1024  # elements for one program of the routing kernels


class _Tiles(NamedTuple):
    inputs: int
    rows: int
    columns: int
    warps: int
    stages: int


class _RoutedPairs(NamedTuple):
    topk_ids: Tensor  # [pairs]
    tile_inputs: int
    pairs: Tensor | None  # sorted into tiles by expert; None if each pair gets its own GEMV
    tile_experts: Tensor | None


def warm_up_token_counts(spec: ModelSpec, max_tokens: int) -> list[int]:
    """Returns step sizes that compile every kernel variant needed by a step of up to `max_tokens`."""
    counts = {1, *_INPUT_TILES, MAX_FUSED_ROWS + 1} if spec.weight_format else set()
    if experts := spec.experts:
        smallest, num_experts = {}, experts.num_experts
        for tokens in range(max_tokens, 0, -1):
            pairs = tokens * experts.top_k
            smallest[_uses_gemv(tokens, pairs, num_experts), _expert_tile(pairs, num_experts)] = tokens
        counts |= set(smallest.values())
    return sorted({min(num_tokens, max_tokens) for num_tokens in counts})


@dataclass(frozen=True)
class TritonLinearOps:
    num_sms: int
    shared_memory_bytes: int  # the limit for one thread block
    hopper: bool = False  # or later, which brings TMA and programmatic dependent launch
    # scripts/time_matrices.py times other values of these.
    gemv_rows: int = 8  # rows of the matrix for one GEMV program
    gemv_warps: int = 4
    programs_per_sm: int = 4  # K is split until there are this many

    @property
    def _dense(self) -> DenseLinearOps:
        return DenseLinearOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    def fuses_activation(self, num_tokens: int, gate_up: Matrix) -> bool:
        return isinstance(gate_up, Tensor) and self._dense.fuses_activation(num_tokens, gate_up)

    def gated(self, inputs: Tensor, gate_up: Matrix, activation: Activation) -> Tensor:
        assert isinstance(gate_up, Tensor)
        return self._dense.gated(inputs, gate_up, activation)

    def linear(self, inputs: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(matrix, Tensor):
            return self._dense.linear(inputs, matrix, bias)
        num_tokens = len(inputs)
        output = inputs.new_empty(num_tokens, matrix.shape[0])
        for order, rows in enumerate(matrix.sections if num_tokens else ()):
            section, target = matrix.part(rows, order), output[:, rows.start : rows.stop]
            section_bias = None if bias is None else bias[rows.start : rows.stop]
            permuted = _permute_inputs(inputs.contiguous(), section, None, 1)
            if num_tokens == 1:
                self._gemv(permuted, section, None, section_bias, target)
            elif num_tokens <= MAX_FUSED_ROWS:
                self._split_k_gemm(permuted, section, section_bias, target)
            else:
                dequantize_and_matmul(permuted, section, target, _dequantize, CUBLAS_DEQUANT_ELEMENTS)
                if section_bias is not None:
                    target += section_bias
            del permuted
        return output

    def experts(
        self,
        inputs: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: Matrix,
        down: Matrix,
        activate: Callable[[Tensor], Tensor],
    ) -> Tensor:
        if not len(inputs) or not down.shape[-1]:
            return torch.zeros_like(inputs)
        dense = isinstance(gate_up, Tensor) or isinstance(down, Tensor)
        routed, multiply = _route_pairs(topk_ids, gate_up.shape[0], dense), self._grouped_gemm
        results = multiply(activate(multiply(inputs.contiguous(), gate_up, routed)), down, routed)
        output = inputs.new_empty(inputs.shape)
        _sum_partials(results.view(*topk_ids.shape, -1), topk_weights.contiguous(), None, output)
        return output

    def _grouped_gemm(self, inputs: Tensor, matrix: Matrix, routed: _RoutedPairs) -> Tensor:
        """Returns [pairs, rows]. `inputs` has a row for each token or for each (token, expert) pair."""
        output = inputs.new_empty(len(routed.topk_ids), matrix.shape[1])
        tiles = self._tiles(routed.tile_inputs, inputs, isinstance(matrix, Tensor))
        if isinstance(matrix, Tensor):
            self._gemm(inputs, matrix, routed, None, output, tiles, 1)
            return output
        for order, rows in enumerate(matrix.sections):
            section, target = matrix.part(rows, order), output[:, rows.start : rows.stop]
            permuted = _permute_inputs(inputs, section, routed.topk_ids, len(output) // len(inputs))
            if routed.pairs is None:
                self._gemv(permuted, section, routed.topk_ids, None, target)
            else:
                self._gemm(permuted, section, routed, None, target, tiles, 1)
            del permuted
        return output

    def _gemv(
        self,
        inputs: Tensor,
        matrix: PackedMatrix,
        topk_ids: Tensor | None,
        bias: Tensor | None,
        output: Tensor,
    ) -> None:
        packing, rows = matrix.packing, output.shape[1]
        row_words, warp_words = packing.width // packing.planes, 32 * 4
        warps = self.gemv_warps
        while warps > 1 and -row_words % (warps * warp_words) > row_words // 6:  # too many would idle
            warps //= 2
        matmul.quantized_gemv[(math.ceil(rows / self.gemv_rows), len(output))](
            inputs, *_tensors(matrix), topk_ids, bias, output, *_expert_strides(matrix), output.stride(0),
            1 if topk_ids is None else matrix.shape[0], rows,
            inputs.shape[1], packing.width, packing.groups.size, **_constants(packing),
            FAN_OUT=len(output) // len(inputs), BLOCK_N=self.gemv_rows, BLOCK_WORDS=warps * warp_words,
            num_warps=warps, num_stages=1, launch_pdl=self.hopper,
        )  # fmt: skip

    def _split_k_gemm(
        self, inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, output: Tensor
    ) -> None:
        """A small batch leaves most SMs idle, so K is split. The split depends only on the tile size."""
        num_tokens, rows = output.shape
        tile_inputs = next((size for size in _INPUT_TILES if num_tokens <= size), MAX_TILE_ROWS)
        tiles = self._tiles(tile_inputs, inputs, dense=False)
        target_programs = self.programs_per_sm * self.num_sms
        max_inputs = tile_inputs
        if tile_inputs == MAX_TILE_ROWS:  # one such program fills an SM
            target_programs, max_inputs = self.num_sms, MAX_FUSED_ROWS
        splits = min(
            matrix.packing.max_splits,
            target_programs // math.ceil(rows / tiles.rows),
            SPLIT_K_ELEMENTS // (max_inputs * rows),
        )
        if splits <= 1:
            self._gemm(inputs, matrix, None, bias, output, tiles, 1)
            return
        parts = inputs.new_empty((num_tokens, splits, rows), dtype=torch.float32)
        self._gemm(inputs, matrix, None, None, parts.flatten(0, 1), tiles, splits)
        _sum_partials(parts, None, bias, output)

    def _gemm(
        self,
        inputs: Tensor,
        matrix: Matrix,
        routed: _RoutedPairs | None,
        bias: Tensor | None,
        output: Tensor,
        tiles: _Tiles,
        splits: int,
    ) -> None:
        pairs, tile_experts = (routed.pairs, routed.tile_experts) if routed else (None, None)
        num_tokens, rows = len(inputs if pairs is None else pairs), output.shape[1]
        packing = None if isinstance(matrix, Tensor) else matrix.packing
        width, groups = (packing.width, packing.groups.size) if packing else (inputs.shape[1], 0)
        matmul.gemm[(math.ceil(num_tokens / tiles.inputs) * math.ceil(rows / tiles.rows), splits)](
            inputs, *_tensors(matrix), pairs, tile_experts, bias, output,
            *_expert_strides(matrix), output.stride(0),
            num_tokens, rows, inputs.shape[1], width, groups, len(output) // len(inputs),
            math.ceil(width / (splits * tiles.columns)) * tiles.columns, **_constants(packing),
            BLOCK_M=tiles.inputs, BLOCK_N=tiles.rows, BLOCK_K=tiles.columns,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip

    def _tiles(self, inputs: int, like: Tensor, dense: bool) -> _Tiles:
        large_smem = self.shared_memory_bytes >= LARGE_SHARED_MEMORY_BYTES
        if like.element_size() == 4:  # tensor cores do not multiply float32 exactly
            return _Tiles(inputs, 32, 32 if dense else TILE_COLUMNS, 4 if inputs <= 32 else 8, 2)
        if inputs < 64:
            return _Tiles(inputs, 64, TILE_COLUMNS, 4, 3 if dense and not large_smem else 4)
        if dense:
            return _Tiles(inputs, 128, 64, inputs // 16, 4 if large_smem else 3)
        if inputs == 64:
            return _Tiles(inputs, 64, TILE_COLUMNS, 4, 3)
        return _Tiles(inputs, 128, TILE_COLUMNS, 8, 3 if large_smem else 2)


def _uses_gemv(tokens: int, pairs: int, num_experts: int) -> bool:
    """While few pairs share an expert, reading some experts twice costs less than a mostly empty GEMM."""
    return tokens == 1 or 2 * pairs <= num_experts


def _expert_tile(pairs: int, num_experts: int) -> int:
    """Picks a tile larger than the mean number of pairs per expert, so that most experts are read once."""
    return next((size for size in _INPUT_TILES if 3 * pairs <= 2 * size * num_experts), MAX_TILE_ROWS)


def _route_pairs(topk_ids: Tensor, num_experts: int, dense: bool) -> _RoutedPairs:
    tokens, topk_ids = len(topk_ids), topk_ids.contiguous().view(-1)
    size = _expert_tile(len(topk_ids), num_experts)
    if not dense and _uses_gemv(tokens, len(topk_ids), num_experts):
        return _RoutedPairs(topk_ids, size, None, None)
    tile_experts = topk_ids.new_empty(len(topk_ids) // size + num_experts, dtype=torch.int32)
    pairs = tile_experts.new_empty(len(tile_experts) * size)
    routing.sort_by_expert[(num_experts,)](
        topk_ids, pairs, tile_experts, len(topk_ids), num_experts, size, _BLOCK
    )
    return _RoutedPairs(topk_ids, size, pairs, tile_experts)


def _permute_inputs(inputs: Tensor, section: PackedMatrix, topk_ids: Tensor | None, fan_out: int) -> Tensor:
    if not section.packing.orders:
        return inputs
    orders, width = section.orders, section.packing.width
    output = inputs.new_empty(len(inputs) * fan_out, width)
    routing.permute_columns[(len(output), math.ceil(width / _BLOCK))](
        inputs, orders, topk_ids, output, orders.stride(0), len(orders), fan_out, inputs.shape[1], width,
        _BLOCK,
    )  # fmt: skip
    return output


def _dequantize(block: PackedMatrix, dtype: torch.dtype) -> Tensor:
    packing, rows, block_rows = block.packing, block.shape[0], 64
    output, tiles = block.words.new_empty((rows, packing.width), dtype=dtype), packing.width // TILE_COLUMNS
    matmul.dequantize[(tiles, math.ceil(rows / block_rows))](
        *_tensors(block), output, rows, packing.groups.size, tiles, **_constants(packing), BLOCK_N=block_rows
    )
    return output


def _sum_partials(parts: Tensor, topk_weights: Tensor | None, bias: Tensor | None, output: Tensor) -> None:
    rows, num_parts, width = parts.shape
    routing.sum_partials[(rows, math.ceil(width / _BLOCK))](
        parts, topk_weights, bias, output, output.stride(0), width, num_parts, _BLOCK
    )


def _tensors(matrix: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if isinstance(matrix, Tensor):
        return matrix, None, None
    return matrix.words, matrix.scales, matrix.plane_groups if matrix.packing.uneven else None


def _expert_strides(matrix: Matrix) -> list[int]:
    is_stack = len(matrix.shape) > 2
    return [tensor.stride(0) if is_stack and tensor is not None else 0 for tensor in _tensors(matrix)]


def _constants(packing: Packing | None) -> dict[str, Any]:
    if packing is None:
        unused = ("GROUP_SIZE", "PLANES_PER_SCALE", "SCALE_WORDS")
        return {"KIND": "dense", "UNEVEN": False, "HAS_ZEROS": False, **dict.fromkeys(unused, 0)}
    aligned_planes = math.gcd(packing.group_size, TILE_COLUMNS) // packing.plane_columns
    return {
        "KIND": packing.kind,
        "GROUP_SIZE": packing.group_size,
        "PLANES_PER_SCALE": 1 if packing.uneven else aligned_planes,
        "UNEVEN": packing.uneven,
        "HAS_ZEROS": packing.has_zeros,
        "SCALE_WORDS": packing.scale_words,
    }
