"""Chooses kernels and tile sizes for a mixture of experts, and launches them.

Nothing here synchronizes with the GPU or takes a shape from its data, so CUDA graphs can capture all of it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from backends.kernels.interface import Experts, SharedExpert
from backends.kernels.triton import expert_kernels, routing
from backends.kernels.triton.hardware import LARGE_SHARED_MEMORY_BYTES, next_power_of_two
from backends.kernels.triton.products import Layout, operands
from backends.quantization.packed import Matrix, PackedMatrix, Section, sections
from loaders.models.ffn import Activation, MoE
from loaders.models.spec import ModelSpec
from loaders.planner.matrix_memory import MAX_TILE_ROWS, TILE_COLUMNS

_BLOCK = 1024  # elements for one program of the kernels around the products


class _Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


class _Routing(NamedTuple):
    logits: Tensor
    expert_scales: Tensor | None
    sizes: routing.RouterSizes
    first_expert: int
    num_held: int
    topk_ids: Tensor | None = None
    topk_weights: Tensor | None = None
    tile_sizes: tuple[int, ...] = ()  # none if each pair gets its own GEMV
    sorted_pairs: Tensor | None = None
    tiles: Tensor | None = None


def expert_token_counts(spec: ModelSpec, max_tokens: int) -> set[int]:
    """Returns step sizes that compile every variant of these kernels that a step can need."""
    smallest = {}
    for moe in {layer.ffn for layer in spec.layers if isinstance(layer.ffn, MoE)}:
        for tokens in range(max_tokens, 0, -1):
            sizes = (_tile_sizes(tokens, moe.top_k, moe.num_experts, dense) for dense in (False, True))
            smallest[moe, *sizes] = tokens
    return set(smallest.values())


@dataclass(frozen=True)
class ExpertOps:
    num_sms: int
    shared_memory_bytes: int  # the limit for one thread block
    hopper: bool = False  # or later, which brings TMA and programmatic dependent launch
    inline = True
    early = True
    prefetch = True
    summed = True

    def moe(self, inputs: Tensor, logits: Tensor, experts: Experts, shared: SharedExpert | None) -> Tensor:
        weights, inputs, (num_tokens, hidden) = experts.weights, inputs.contiguous(), inputs.shape
        results, topk_ids, top_k, num_held = inputs, None, 0, weights.down.shape[0]
        if num_tokens and math.prod(weights.down.shape):
            routed, top_k = self._route(logits.contiguous(), experts), experts.top_k
            results = self._project(inputs, weights.gate_up, weights.gate_up_bias, routed, experts.activation)
            results = self._project(results, weights.down, weights.down_bias, routed, None)
            if routed.tile_sizes and num_held < weights.num_experts:
                topk_ids = routed.topk_ids
            if not self.summed:
                return results.view(num_tokens, -1, hidden)
        output = torch.empty_like(inputs)
        expert_kernels.sum_pairs[(num_tokens, math.ceil(hidden / _BLOCK))](
            results, topk_ids, inputs, *(shared or (None, None)), output, weights.first_expert, num_held,
            hidden, next_power_of_two(hidden), top_k, _BLOCK, launch_pdl=self.hopper,
        )  # fmt: skip
        return output

    def _route(self, logits: Tensor, experts: Experts) -> _Routing:
        weights, top_k, (num_tokens, num_experts) = experts.weights, experts.top_k, logits.shape
        num_held = weights.down.shape[0]
        sizes = routing.router_sizes(num_experts, top_k, experts.renormalize)
        routed = _Routing(logits, experts.expert_scales, sizes, weights.first_expert, num_held)
        tile_sizes = _tile_sizes(num_tokens, top_k, num_experts, isinstance(weights.gate_up, Tensor))
        stacks = weights.gate_up, weights.down
        permutes = any(_is_permuted(section) for stack in stacks for _, section in sections(stack))
        if not tile_sizes and not permutes and self.inline:
            return routed
        topk_ids = logits.new_empty(num_tokens * top_k, dtype=torch.int32)
        topk_weights = torch.empty_like(topk_ids, dtype=torch.float32)
        routing.route[(num_tokens,)](
            logits, experts.expert_scales, topk_ids, topk_weights, sizes, num_warps=1, launch_pdl=self.hopper
        )
        routed = routed._replace(topk_ids=topk_ids, topk_weights=topk_weights)
        if not tile_sizes:
            return routed
        tiles = topk_ids.new_empty(len(topk_ids) // tile_sizes[-1] + num_held, 2)
        sorted_pairs = topk_ids.new_empty(len(tiles) * tile_sizes[-1])
        block = 128 if tile_sizes[-1] <= 32 else 1024
        routing.sort_pairs[(num_held,)](
            topk_ids, sorted_pairs, tiles, num_tokens, weights.first_expert, tile_sizes[-1], sizes, block,
            num_warps=max(4, block // 64), launch_pdl=self.hopper,
        )  # fmt: skip
        return routed._replace(tile_sizes=tile_sizes, sorted_pairs=sorted_pairs, tiles=tiles)

    def _project(
        self,
        inputs: Tensor,
        stack: Matrix,
        bias: Tensor | None,
        routed: _Routing,
        activation: Activation | None,
    ) -> Tensor:
        """Returns a row for each pair. `inputs` has a row for each token or for each pair."""
        parts, width = list(sections(stack)), stack.shape[1] // (2 if activation else 1)
        stages = ["down"] if not activation else ["gate_up"] if len(parts) == 1 else ["gate", "up"]
        output = inputs.new_empty(len(routed.logits) * routed.sizes.top_k, width)
        for stage, (rows, section) in zip(stages, parts, strict=True):
            permuted, (tensors, layout) = _permute_inputs(inputs, section, routed), operands(section)
            biases = (None, 0) if bias is None else (bias[:, rows], bias.stride(0))
            arguments = permuted, tensors, tuple(tensor.stride(0) for tensor in tensors), *biases, output
            constants = width, stage, activation, layout, len(output) // len(permuted)
            num_rows = rows.stop - rows.start
            if routed.tiles is None:
                block_rows, warps = self._gemv_tiles(layout, stage)
                expert_kernels.expert_gemv[(math.ceil(num_rows / block_rows), len(output))](
                    *arguments, routed.logits, routed.expert_scales, routed.topk_ids, routed.topk_weights,
                    routed.first_expert, routed.num_held, *constants, routed.sizes, block_rows, warps,
                    self.early, self.prefetch, num_warps=warps, num_stages=1, launch_pdl=self.hopper,
                )  # fmt: skip
            else:
                tiles = self._gemm_tiles(layout, stage, routed.tile_sizes[-1], inputs.element_size())
                expert_kernels.grouped_gemm[(math.ceil(num_rows / tiles.rows), len(routed.tiles))](
                    *arguments, routed.sorted_pairs, routed.tiles, routed.topk_weights, *constants,
                    routed.tile_sizes, tiles.rows, tiles.columns, self.early,
                    num_warps=tiles.warps, num_stages=tiles.stages, launch_pdl=self.hopper,
                )  # fmt: skip
            del permuted, arguments
        return output

    def _gemv_tiles(self, layout: Layout, stage: str) -> tuple[int, int]:
        return (2 if layout.format is None else 8), min(4, max(1, next_power_of_two(layout.width) // 1024))

    def _gemm_tiles(self, layout: Layout, stage: str, pairs: int, itemsize: int) -> _Tiles:
        large_smem, dense = self.shared_memory_bytes >= LARGE_SHARED_MEMORY_BYTES, layout.format is None
        if itemsize == 4:  # tensor cores do not multiply float32 exactly
            return _Tiles(32, 32 if dense else TILE_COLUMNS, 4 if pairs <= 32 else 8, 2)
        if pairs < 64:
            return _Tiles(64, TILE_COLUMNS, 4, 3 if dense and not large_smem else 4)
        if dense:
            return _Tiles(128, 64, pairs // 16, 4 if large_smem else 3)
        if pairs == 64:
            return _Tiles(64, TILE_COLUMNS, 4, 3)
        return _Tiles(128, TILE_COLUMNS, 8, 3 if large_smem else 2)


def _tile_sizes(tokens: int, top_k: int, num_experts: int, dense: bool) -> tuple[int, ...]:
    """Returns the numbers of pairs that a tile is multiplied at, or none if each pair gets its own GEMV.

    While few pairs share an expert, reading some experts twice costs less than a mostly empty GEMM. A tile is
    larger than the mean number of pairs per expert, so that most experts are read once.
    """
    pairs = tokens * top_k
    if tokens == 1 or (8 if dense else 2) * pairs <= num_experts:
        return ()
    return (next((size for size in (16, 32, 64) if 3 * pairs <= 2 * size * num_experts), MAX_TILE_ROWS),)


def _is_permuted(section: Section) -> bool:
    return isinstance(section, PackedMatrix) and bool(section.packing.orders)


def _permute_inputs(inputs: Tensor, section: Section, routed: _Routing) -> Tensor:
    if not _is_permuted(section):
        return inputs
    assert isinstance(section, PackedMatrix) and routed.topk_ids is not None
    orders, width = section.orders, section.packing.width
    output = inputs.new_empty(len(routed.topk_ids), width)
    routing.permute_columns[(len(output), math.ceil(width / _BLOCK))](
        inputs, orders, routed.topk_ids, output, orders.stride(0), routed.first_expert, routed.num_held,
        len(output) // len(inputs), inputs.shape[1], width, _BLOCK,
    )  # fmt: skip
    return output
