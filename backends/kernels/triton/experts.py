"""Chooses kernels and tile sizes for a mixture of experts, and launches them.

Nothing here synchronizes with the GPU or takes a shape from its data, so CUDA graphs can capture all of it.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from backends.kernels.interface import Experts, ExpertWeights, SharedExpert
from backends.kernels.triton import expert_kernels, routing
from backends.kernels.triton.exl3 import Exl3LinearOps, PairTiles
from backends.kernels.triton.hardware import (
    LARGE_SHARED_MEMORY_BYTES,
    LARGEST_SHARED_MEMORY_BYTES,
    gemv_warps,
    next_power_of_two,
)
from backends.kernels.triton.input_order import is_permuted, permute_inputs
from backends.kernels.triton.products import Layout, operands
from backends.kernels.triton.tile_order import BAND_TILES
from backends.quantization.exl3 import Exl3Matrix
from backends.quantization.packed import Matrix, PackedMatrix, sections
from loaders.models.ffn import Activation, MoE, activated_width, is_gated
from loaders.models.spec import ModelSpec
from loaders.planner.matrix_memory import MAX_TILE_ROWS, TILE_COLUMNS

_BLOCK = 1024  # elements for one program of the kernels around the products
_FEW_MXFP4_PAIRS = (8, 16)
_MANY_MXFP4_PAIRS = (64, 2 * MAX_TILE_ROWS)  # The plan has room for sorted pairs in tiles of this size.
_Tuning = Literal["dense", "mxfp4", "quantized"]  # the weights that tile sizes were chosen for
# Choosing among the experts takes a step for each rank and expert. From this many, one launch that does it
# for all programs of the GEMVs costs less than their each doing it.
_MIN_ROUTING_STEPS = 4096


class _Tiles(NamedTuple):
    rows: int  # of the matrix, with the gate's and the up projection's together
    warps: int
    columns: int = 0
    stages: int = 1
    band: int = BAND_TILES.value


class Routing(NamedTuple):
    """The GEMV can do with the logits, so the rest is computed only where it is needed or pays."""

    logits: Tensor
    experts: Experts
    topk_ids: Tensor | None = None  # [pairs]
    topk_weights: Tensor | None = None  # [pairs]
    tile_sizes: tuple[int, ...] = ()
    sorted_pairs: Tensor | None = None  # [tiles, the last of `tile_sizes`]
    tiles: Tensor | None = None  # [tiles, 2]
    slots: Tensor | None = None  # [held experts], if they are offloaded

    @property
    def router(self) -> routing.RouterConstants:
        return routing.router_constants(self.logits.shape[1], self.experts)

    @property
    def router_tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.logits, self.experts.correction_bias, self.experts.expert_scales

    @property
    def held(self) -> tuple[int, int]:
        """The shard's first expert, and how many it holds."""
        return self.experts.weights.first_expert, self.experts.weights.num_held


def expert_token_counts(spec: ModelSpec, max_tokens: int) -> set[int]:
    """Returns step sizes that compile every variant of these kernels that a step can need."""
    smallest = {}
    for moe in {layer.ffn for layer in spec.layers if isinstance(layer.ffn, MoE)}:
        for tokens in range(max_tokens, 0, -1):
            sizes = (_tile_sizes(tokens, moe.top_k, moe.num_experts, tuning) for tuning in get_args(_Tuning))
            smallest[moe, *sizes] = tokens
    return set(smallest.values())


@dataclass(frozen=True)
class ExpertOps:
    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    def moe(self, inputs: Tensor, logits: Tensor, experts: Experts, shared: SharedExpert | None) -> Tensor:
        weights, inputs, (num_tokens, hidden) = experts.weights, inputs.contiguous(), inputs.shape
        routed, results, top_k = Routing(logits.contiguous(), experts), inputs, 0
        if num_tokens and math.prod(weights.down.shape):
            tuning = self._tuning(weights, inputs.dtype)
            routed, top_k = self.route(routed, tuning), experts.top_k
            results = self._project(inputs, weights.gate_up, weights.gate_up_bias, routed, experts.activation)
            results = self._project(results, weights.down, weights.down_bias, routed, None)
        output = torch.empty_like(inputs)
        expert_kernels.sum_pairs[(num_tokens, math.ceil(hidden / _BLOCK))](
            results, routed.topk_ids, routed.topk_weights, inputs, *(shared or (None, None)), output,
            *routed.held, hidden, next_power_of_two(hidden), top_k, _BLOCK, launch_pdl=self.hopper,
        )  # fmt: skip
        return output

    def _tuning(self, weights: ExpertWeights, dtype: torch.dtype) -> _Tuning:
        """MXFP4's own tiles need an H100's shared memory, and bfloat16, which is cheaper to decode to."""
        if isinstance(weights.gate_up, Tensor):
            return "dense"
        fits = dtype == torch.bfloat16 and self.shared_memory_bytes >= LARGEST_SHARED_MEMORY_BYTES
        return "mxfp4" if fits and _is_mxfp4(weights.gate_up) and _is_mxfp4(weights.down) else "quantized"

    def route(self, routed: Routing, tuning: _Tuning) -> Routing:
        logits, experts, router = routed.logits, routed.experts, routed.router
        cache = experts.weights.cache
        stacks = experts.weights.gate_up, experts.weights.down
        tile_sizes = _tile_sizes(len(logits), router.top_k, router.num_experts, tuning)
        all_sections = [section for stack in stacks for _, section in sections(stack)]
        if any(are_exl3 := [isinstance(section, Exl3Matrix) for section in all_sections]):
            tile_sizes = tile_sizes or (1 if all(are_exl3) else 16,)  # Its kernels always take tiles.
        is_costly = router.top_k * router.num_experts >= _MIN_ROUTING_STEPS
        if not (tile_sizes or is_costly or cache or any(map(is_permuted, all_sections))):
            return routed
        topk_ids = logits.new_empty(len(logits) * router.top_k, dtype=torch.int32)
        topk_weights = torch.empty_like(topk_ids, dtype=torch.float32)
        routing.route[(len(logits),)](
            *routed.router_tensors, topk_ids, topk_weights, router, num_warps=1, launch_pdl=self.hopper
        )
        slots = cache.fetch(topk_ids.view(len(logits), -1)) if cache else None
        if not tile_sizes:
            # Where the weights are applied affects rounding, which offloading must not change.
            return routed._replace(
                topk_ids=topk_ids, topk_weights=topk_weights if is_costly else None, slots=slots
            )
        (first_expert, num_held), tile_size = routed.held, tile_sizes[-1]
        tiles = topk_ids.new_empty(len(topk_ids) // tile_size + num_held * (tile_size > 1), 2)
        sorted_pairs = topk_ids.new_empty(len(tiles), tile_size)
        if tile_size == 1:
            routing.list_pairs[(len(tiles),)](
                topk_ids, sorted_pairs, tiles, *routed.held, slots, num_warps=1, launch_pdl=self.hopper
            )
        else:
            block, warps = (128, 4) if tile_size <= 32 else (_BLOCK, 16)
            routing.sort_pairs[(num_held,)](
                topk_ids, sorted_pairs, tiles, len(logits), first_expert, tile_size, router, block, slots,
                num_warps=warps, launch_pdl=self.hopper,
            )  # fmt: skip
        return Routing(logits, experts, topk_ids, topk_weights, tile_sizes, sorted_pairs, tiles, slots)

    def _project(
        self,
        inputs: Tensor,
        stack: Matrix,
        bias: Tensor | None,
        routed: Routing,
        activation: Activation | None,
    ) -> Tensor:
        """Returns a row for each pair. `inputs` has a row for each token or for each pair."""
        parts, width = list(sections(stack)), activated_width(stack.shape[1], activation)
        output = inputs.new_empty(len(routed.logits) * routed.experts.top_k, width)
        for stage, (rows, section) in zip(_stages(activation, len(parts)), parts, strict=True):
            if isinstance(section, Exl3Matrix):
                assert routed.sorted_pairs is not None and routed.tiles is not None
                Exl3LinearOps(self.num_sms, self.shared_memory_bytes, self.hopper).linear_into(
                    inputs, section, None if bias is None else bias[:, rows], output,
                    PairTiles(routed.sorted_pairs, routed.tiles), activation if stage == "up" else None,
                )  # fmt: skip
                continue
            permuted = permute_inputs(inputs, section, routed.topk_ids, routed.held, routed.slots)
            tensors, layout = operands(section)
            biases = (None, 0) if bias is None else (bias[:, rows], bias.stride(0))
            arguments = permuted, tensors, tuple(tensor.stride(0) for tensor in tensors), *biases, output
            constants = width, stage, activation, layout, len(output) // len(permuted)
            tiles = self._tiles(layout, routed.tile_sizes, inputs.element_size())
            block = tiles.rows // 2 if stage == "gate_up" else tiles.rows
            options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "launch_pdl": self.hopper}
            if routed.tiles is None:
                topk_ids = None if routed.topk_weights is None else routed.topk_ids
                expert_kernels.expert_gemv[(math.ceil(width / block), len(output))](
                    *arguments, *routed.router_tensors, topk_ids, routed.slots, *routed.held,
                    *constants, routed.router, block, tiles.warps, **options,
                )  # fmt: skip
            else:
                expert_kernels.grouped_gemm[(math.ceil(width / block) * len(routed.tiles),)](
                    *arguments, routed.sorted_pairs, routed.tiles, len(routed.tiles), *constants,
                    routed.tile_sizes, block, tiles.columns, tiles.band, **options,
                )  # fmt: skip
            del permuted, arguments
        return output

    def _tiles(self, layout: Layout, tile_sizes: tuple[int, ...], itemsize: int) -> _Tiles:
        if not tile_sizes:
            return _gemv_tiles(layout)
        pairs, dense = tile_sizes[-1], layout.format is None
        large_smem = self.shared_memory_bytes >= LARGE_SHARED_MEMORY_BYTES
        if itemsize == 4:  # tensor cores do not multiply float32 exactly
            return _Tiles(32, 4 if pairs <= 32 else 8, 32 if dense else TILE_COLUMNS, 2)
        if tile_sizes == _FEW_MXFP4_PAIRS:
            # Memory is faster when each row gives 128 bytes at a time, and the experts are read in turn.
            return _Tiles(64, 4, 2 * TILE_COLUMNS, 3, band=1)
        if pairs < 64:
            return _Tiles(64, 4, TILE_COLUMNS, 3 if dense and not large_smem else 4)
        if dense and pairs > 64 and self.shared_memory_bytes >= LARGEST_SHARED_MEMORY_BYTES:
            return _Tiles(256, 8, 64, 4)
        if dense:
            return _Tiles(128, pairs // 16, 64, 4 if large_smem else 3)
        if pairs == 64:
            return _Tiles(64, 4, TILE_COLUMNS, 3)
        return _Tiles(128, 8, TILE_COLUMNS, 3 if large_smem else 2)


def _is_mxfp4(stack: Matrix) -> bool:
    return isinstance(stack, PackedMatrix) and stack.packing.kind == "mxfp4"


def _stages(activation: Activation | None, num_sections: int) -> list[str]:
    if not activation:
        return ["down"]
    if not is_gated(activation):
        return ["up"]
    return ["gate_up"] if num_sections == 1 else ["gate", "up"]


def _gemv_tiles(layout: Layout) -> _Tiles:
    """A short row stays within one warp, whose sum is cheap."""
    if layout.format is None:
        warps = min(4, max(1, next_power_of_two(layout.width) // 1024))
        return _Tiles(4 if warps == 1 else 2, warps)
    return _Tiles(8, gemv_warps(layout.width, 32 * 32))


def _tile_sizes(tokens: int, top_k: int, num_experts: int, tuning: _Tuning) -> tuple[int, ...]:
    """Returns the numbers of pairs that a tile is multiplied at, or none if each pair gets its own GEMV.

    While few pairs share an expert, reading some experts twice costs less than a mostly empty GEMM. A tile is
    larger than the mean number of pairs per expert, so that most experts are read once.
    """
    pairs = tokens * top_k
    if tokens == 1 or (8 if tuning == "dense" else 2) * pairs <= num_experts:
        return ()
    if tuning == "mxfp4" and 3 * pairs <= 2 * _FEW_MXFP4_PAIRS[-1] * num_experts:
        return _FEW_MXFP4_PAIRS
    if tuning == "mxfp4" and 4 * pairs >= 3 * _MANY_MXFP4_PAIRS[-1] * num_experts:
        return _MANY_MXFP4_PAIRS  # Each weight is then decoded about once.
    return next(
        ((size,) for size in (16, 32, 64) if 3 * pairs <= 2 * size * num_experts), (32, MAX_TILE_ROWS)
    )
