"""Chooses a kernel and tile sizes for each matrix product, and launches it.

Nothing here synchronizes with the GPU or takes a shape from its data, so CUDA graphs can capture all of it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from backends.kernels.interface import ExpertWeights
from backends.kernels.triton import matmul, routing
from backends.kernels.triton.dense import DenseLinearOps
from backends.kernels.triton.dequantize import format_of
from backends.kernels.triton.hardware import LARGE_SHARED_MEMORY_BYTES, next_power_of_two
from backends.kernels.triton.packed import WARM_UP_TOKEN_COUNTS, PackedLinearOps
from backends.quantization.packed import Matrix, PackedMatrix, sections
from loaders.models.ffn import Activation, MoE
from loaders.models.spec import ModelSpec
from loaders.planner.matrix_memory import MAX_TILE_ROWS, TILE_COLUMNS

_INPUT_TILES = (16, 32, 64, MAX_TILE_ROWS)
_BLOCK = 1024  # elements for one program of the routing kernels

_Section = Tensor | PackedMatrix


class _Tiles(NamedTuple):
    inputs: int
    rows: int
    columns: int
    warps: int
    stages: int


class _RoutedPairs(NamedTuple):
    topk_ids: Tensor  # [pairs]
    first_expert: int
    num_held: int
    tile_inputs: int
    pairs: Tensor | None = None  # sorted into tiles by expert; None if each pair gets its own GEMV
    tile_experts: Tensor | None = None


def warm_up_token_counts(spec: ModelSpec, max_tokens: int) -> list[int]:
    """Returns step sizes that compile every kernel variant needed by a step of up to `max_tokens`."""
    is_quantized = spec.formats or any(layer.formats for layer in spec.layers)
    counts = set(WARM_UP_TOKEN_COUNTS) if is_quantized else set()
    for moe in {layer.ffn for layer in spec.layers if isinstance(layer.ffn, MoE)}:
        smallest = {}
        for tokens in range(max_tokens, 0, -1):
            pairs = tokens * moe.top_k
            paths = (_uses_gemv(tokens, pairs, moe.num_experts, dense) for dense in (False, True))
            smallest[*paths, _expert_tile(pairs, moe.num_experts)] = tokens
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

    @property
    def _dense(self) -> DenseLinearOps:
        return DenseLinearOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    @property
    def _packed(self) -> PackedLinearOps:
        return PackedLinearOps(self.num_sms, self.shared_memory_bytes, self.hopper)

    def fuses_activation(self, num_tokens: int, gate_up: Matrix) -> bool:
        if isinstance(gate_up, PackedMatrix):
            return self._packed.fuses_activation(num_tokens, gate_up)
        return isinstance(gate_up, Tensor) and self._dense.fuses_activation(num_tokens, gate_up)

    def gated(self, inputs: Tensor, gate_up: Matrix, activation: Activation) -> Tensor:
        if isinstance(gate_up, PackedMatrix):
            return self._packed.gated(inputs, gate_up, activation)
        assert isinstance(gate_up, Tensor)
        return self._dense.gated(inputs, gate_up, activation)

    def linear(self, inputs: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(matrix, Tensor):
            return self._dense.linear(inputs, matrix, bias)
        num_tokens = len(inputs)
        output = inputs.new_empty(num_tokens, matrix.shape[0])
        inputs = inputs.contiguous()
        for rows, section in sections(matrix) if num_tokens else ():
            target, section_bias = output[:, rows], None if bias is None else bias[rows]
            if isinstance(section, Tensor):
                self._dense.linear_into(inputs, section, section_bias, target)
            else:
                self._packed.linear_into(inputs, section, section_bias, target)
        return output

    def route(
        self, logits: Tensor, top_k: int, renormalize: bool, expert_scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        num_tokens, num_experts = logits.shape
        topk_weights = logits.new_empty((num_tokens, top_k), dtype=torch.float32)
        topk_ids, block = torch.empty_like(topk_weights, dtype=torch.int64), next_power_of_two(num_experts)
        # Within one warp, a reduction needs neither shared memory nor a barrier.
        routing.topk_softmax[(num_tokens,)](
            logits.contiguous(), expert_scales, topk_weights, topk_ids, num_experts, top_k, renormalize,
            block, next_power_of_two(top_k), num_warps=1 if block <= 512 else 4, launch_pdl=self.hopper,
        )  # fmt: skip
        return topk_weights, topk_ids

    def experts(
        self,
        inputs: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        weights: ExpertWeights,
        activate: Callable[[Tensor], Tensor],
    ) -> Tensor:
        if not len(inputs) or not math.prod(weights.down.shape):
            return torch.zeros_like(inputs)
        routed = self._route_pairs(topk_ids, weights)
        results = activate(self._project(inputs.contiguous(), weights.gate_up, weights.gate_up_bias, routed))
        results = self._project(results, weights.down, weights.down_bias, routed)
        output, (num_tokens, hidden) = inputs.new_empty(inputs.shape), inputs.shape
        routing.sum_experts[(num_tokens, math.ceil(hidden / _BLOCK))](
            results, routed.topk_ids, topk_weights.contiguous(), output, routed.first_expert, routed.num_held,
            hidden, topk_ids.shape[1], _BLOCK, launch_pdl=self.hopper,
        )  # fmt: skip
        return output

    def _route_pairs(self, topk_ids: Tensor, weights: ExpertWeights) -> _RoutedPairs:
        num_tokens, num_pairs, num_held = len(topk_ids), topk_ids.numel(), weights.down.shape[0]
        size = _expert_tile(num_pairs, weights.num_experts)
        routed = _RoutedPairs(topk_ids.contiguous().view(-1), weights.first_expert, num_held, size)
        if _uses_gemv(num_tokens, num_pairs, weights.num_experts, isinstance(weights.gate_up, Tensor)):
            return routed
        tile_experts = topk_ids.new_empty(num_pairs // size + num_held, dtype=torch.int32)
        pairs = tile_experts.new_empty(len(tile_experts) * size)
        routing.sort_by_expert[(num_held,)](
            routed.topk_ids, pairs, tile_experts, num_pairs, weights.first_expert, size, _BLOCK,
            launch_pdl=self.hopper,
        )  # fmt: skip
        return routed._replace(pairs=pairs, tile_experts=tile_experts)

    def _project(self, inputs: Tensor, stack: Matrix, bias: Tensor | None, routed: _RoutedPairs) -> Tensor:
        """Returns [pairs, rows]. `inputs` has a row for each token or for each (token, expert) pair."""
        output = inputs.new_empty(len(routed.topk_ids), stack.shape[1])
        for rows, section in sections(stack):
            target, section_bias = output[:, rows], None if bias is None else bias[:, rows]
            permuted = _permute_inputs(inputs, section, routed)
            if routed.pairs is None:
                self._gemv(permuted, section, routed, section_bias, target)
            else:
                tiles = self._tiles(routed.tile_inputs, inputs, isinstance(section, Tensor))
                self._gemm(permuted, section, routed, section_bias, target, tiles, 1)
            del permuted
        return output

    def _gemv(
        self,
        inputs: Tensor,
        matrix: _Section,
        routed: _RoutedPairs | None,
        bias: Tensor | None,
        output: Tensor,
    ) -> None:
        topk_ids, first_expert, num_held = routed[:3] if routed else (None, 0, 1)
        rows, columns, warps = output.shape[1], inputs.shape[1], self.gemv_warps
        if isinstance(matrix, Tensor):
            packing, width, groups = None, columns, 0
            # A short row stays within one warp, whose sum is cheap, and a program then takes several rows.
            block_words = min(4096, next_power_of_two(columns))
            block_rows, warps = max(1, 2048 // block_words), max(1, block_words // 1024)
        else:
            packing, width, groups = matrix.packing, matrix.packing.width, matrix.packing.groups.size
            row_words, warp_words = width // packing.planes, 32 * 4
            while warps > 1 and -row_words % (warps * warp_words) > row_words // 6:  # too many would idle
                warps //= 2
            block_rows, block_words = self.gemv_rows, warps * warp_words
        matmul.gemv[(math.ceil(rows / block_rows), len(output))](
            inputs, *_tensors(matrix), topk_ids, bias, output, *_expert_strides(matrix, bias),
            output.stride(0), first_expert, num_held, rows, columns, width, groups,
            packing and format_of(packing), len(output) // len(inputs), block_rows, block_words,
            num_warps=warps, num_stages=1, launch_pdl=self.hopper,
        )  # fmt: skip

    def _gemm(
        self,
        inputs: Tensor,
        matrix: _Section,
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
            *_expert_strides(matrix, bias), output.stride(0),
            num_tokens, rows, inputs.shape[1], width, groups, len(output) // len(inputs),
            math.ceil(width / (splits * tiles.columns)) * tiles.columns, packing and format_of(packing),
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


def _uses_gemv(tokens: int, pairs: int, num_experts: int, dense: bool) -> bool:
    """While few pairs share an expert, reading some experts twice costs less than a mostly empty GEMM.

    Without weights to dequantize, that GEMM is bound by the bandwidth too, so it takes over sooner.
    """
    return tokens == 1 or (8 if dense else 2) * pairs <= num_experts


def _expert_tile(pairs: int, num_experts: int) -> int:
    """Picks a tile larger than the mean number of pairs per expert, so that most experts are read once."""
    return next((size for size in _INPUT_TILES if 3 * pairs <= 2 * size * num_experts), MAX_TILE_ROWS)


def _permute_inputs(inputs: Tensor, section: _Section, routed: _RoutedPairs | None) -> Tensor:
    if isinstance(section, Tensor) or not section.packing.orders:
        return inputs
    topk_ids, first_expert, num_held = routed[:3] if routed else (None, 0, 1)
    orders, width = section.orders, section.packing.width
    output = inputs.new_empty(len(inputs if topk_ids is None else topk_ids), width)
    routing.permute_columns[(len(output), math.ceil(width / _BLOCK))](
        inputs, orders, topk_ids, output, orders.stride(0), first_expert, num_held,
        len(output) // len(inputs), inputs.shape[1], width, _BLOCK,
    )  # fmt: skip
    return output


def _tensors(matrix: _Section) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if isinstance(matrix, Tensor):
        return matrix, None, None
    return matrix.words, matrix.scales, matrix.plane_groups if matrix.packing.uneven else None


def _expert_strides(matrix: _Section, bias: Tensor | None) -> list[int]:
    is_stack = len(matrix.shape) > 2
    return [
        tensor.stride(0) if is_stack and tensor is not None else 0 for tensor in (*_tensors(matrix), bias)
    ]
