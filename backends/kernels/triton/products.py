"""Chooses a kernel and its tiles for each product, and launches it.

Nothing here waits for the device or takes a shape from its data, so a graph can hold all of it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backends.kernels.triton import matrices, routing
from backends.kernels.triton.dense import DenseProducts
from backends.kernels.triton.tiles import ROOMY_SHARED_MEMORY_BYTES
from backends.matrices.packed import Matrix, PackedMatrix
from backends.matrices.products import multiply_in_blocks
from loaders.model.architecture import Activation, Architecture
from loaders.planning.matrix_memory import (
    EXPANDED_BLOCK_ELEMENTS,
    MAX_FUSED_ROWS,
    MAX_TILE_ROWS,
    SPLIT_ELEMENTS,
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


class _Routes(NamedTuple):
    chosen: Tensor  # [pairs]
    tile_inputs: int
    pairs: Tensor | None  # sorted into tiles; None if each pair is multiplied alone
    owners: Tensor | None


def warm_up_rows(architecture: Architecture, most_rows: int) -> list[int]:
    """Steps of these many rows compile every variant that a step of up to `most_rows` can need."""
    counts = {1, *_INPUT_TILES, MAX_FUSED_ROWS + 1} if architecture.weight_format else set()
    if experts := architecture.experts:
        firsts = {}
        for rows in range(most_rows, 0, -1):
            pairs = rows * experts.per_token
            firsts[_pairs_run_alone(rows, pairs, experts.count), _expert_tile(pairs, experts.count)] = rows
        counts |= set(firsts.values())
    return sorted({min(rows, most_rows) for rows in counts})


@dataclass(frozen=True)
class TritonProducts:
    multiprocessors: int
    shared_memory_bytes: int  # the most that one block may ask for
    hopper: bool = False  # or later: see overlap.py
    # scripts/time_matrices.py tries others.
    row_block: int = 8  # of a matrix, for one program that multiplies a single row of inputs
    row_warps: int = 4
    programs_per_multiprocessor: int = 4  # columns are split until there are that many

    @property
    def _dense(self) -> DenseProducts:
        return DenseProducts(self.multiprocessors, self.shared_memory_bytes, self.hopper)

    def fuses_gate(self, count: int, gate_up: Matrix) -> bool:
        return isinstance(gate_up, Tensor) and self._dense.fuses_gate(count, gate_up)

    def gated(self, inputs: Tensor, gate_up: Matrix, activation: Activation) -> Tensor:
        assert isinstance(gate_up, Tensor)
        return self._dense.gated(inputs, gate_up, activation)

    def linear(self, inputs: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(matrix, Tensor):
            return self._dense.linear(inputs, matrix, bias)
        count = len(inputs)
        output = inputs.new_empty(count, matrix.shape[0])
        for order, rows in enumerate(matrix.sections if count else ()):
            section, target = matrix.part(rows, order), output[:, rows.start : rows.stop]
            own_bias = None if bias is None else bias[rows.start : rows.stop]
            moved = _moved(inputs.contiguous(), section, None, 1)
            if count == 1:
                self._multiply_row(moved, section, None, own_bias, target)
            elif count <= MAX_FUSED_ROWS:
                self._multiply_split(moved, section, own_bias, target)
            else:
                multiply_in_blocks(moved, section, target, _expanded, EXPANDED_BLOCK_ELEMENTS)
                if own_bias is not None:
                    target += own_bias
            del moved
        return output

    def experts(
        self,
        inputs: Tensor,
        chosen: Tensor,
        shares: Tensor,
        gate_up: Matrix,
        down: Matrix,
        activate: Callable[[Tensor], Tensor],
    ) -> Tensor:
        if not len(inputs) or not down.shape[-1]:
            return torch.zeros_like(inputs)
        routes = _route(chosen, gate_up.shape[0], isinstance(gate_up, Tensor) or isinstance(down, Tensor))
        results = self._grouped(activate(self._grouped(inputs.contiguous(), gate_up, routes)), down, routes)
        output = inputs.new_empty(inputs.shape)
        _sum_parts(results.view(*chosen.shape, -1), shares.contiguous(), None, output)
        return output

    def _grouped(self, inputs: Tensor, matrix: Matrix, routes: _Routes) -> Tensor:
        """[pairs, rows], from inputs for each token or for each pair."""
        output = inputs.new_empty(len(routes.chosen), matrix.shape[1])
        tiles = self._tiles(routes.tile_inputs, inputs, isinstance(matrix, Tensor))
        if isinstance(matrix, Tensor):
            self._multiply_tiles(inputs, matrix, routes, None, output, tiles, 1)
            return output
        for order, rows in enumerate(matrix.sections):
            section, target = matrix.part(rows, order), output[:, rows.start : rows.stop]
            moved = _moved(inputs, section, routes.chosen, len(output) // len(inputs))
            if routes.pairs is None:
                self._multiply_row(moved, section, routes.chosen, None, target)
            else:
                self._multiply_tiles(moved, section, routes, None, target, tiles, 1)
            del moved
        return output

    def _multiply_row(
        self, inputs: Tensor, matrix: PackedMatrix, chosen: Tensor | None, bias: Tensor | None, output: Tensor
    ) -> None:
        packing, rows = matrix.packing, output.shape[1]
        row_words, warp_words = packing.width // packing.planes, 32 * 4
        warps = self.row_warps
        while warps > 1 and -row_words % (warps * warp_words) > row_words // 6:  # too many would idle
            warps //= 2
        matrices.multiply_row[(math.ceil(rows / self.row_block), len(output))](
            inputs, *_tensors(matrix), chosen, bias, output, *_expert_strides(matrix), output.stride(0),
            1 if chosen is None else matrix.shape[0], rows,
            inputs.shape[1], packing.width, packing.groups.size, **_constants(packing),
            FAN_OUT=len(output) // len(inputs), BLOCK_ROWS=self.row_block, BLOCK_WORDS=warps * warp_words,
            num_warps=warps, num_stages=1, launch_pdl=self.hopper,
        )  # fmt: skip

    def _multiply_split(
        self, inputs: Tensor, matrix: PackedMatrix, bias: Tensor | None, output: Tensor
    ) -> None:
        """Few rows leave most of the chip idle, so the columns are split. Like tiles get like splits."""
        count, rows = output.shape
        tile_inputs = next((size for size in _INPUT_TILES if count <= size), MAX_TILE_ROWS)
        tiles = self._tiles(tile_inputs, inputs, dense=False)
        wanted_programs = self.programs_per_multiprocessor * self.multiprocessors
        most_inputs = tile_inputs
        if tile_inputs == MAX_TILE_ROWS:  # one such program fills a multiprocessor
            wanted_programs, most_inputs = self.multiprocessors, MAX_FUSED_ROWS
        splits = min(
            matrix.packing.most_splits,
            wanted_programs // math.ceil(rows / tiles.rows),
            SPLIT_ELEMENTS // (most_inputs * rows),
        )
        if splits <= 1:
            self._multiply_tiles(inputs, matrix, None, bias, output, tiles, 1)
            return
        parts = inputs.new_empty((count, splits, rows), dtype=torch.float32)
        self._multiply_tiles(inputs, matrix, None, None, parts.flatten(0, 1), tiles, splits)
        _sum_parts(parts, None, bias, output)

    def _multiply_tiles(
        self,
        inputs: Tensor,
        matrix: Matrix,
        routes: _Routes | None,
        bias: Tensor | None,
        output: Tensor,
        tiles: _Tiles,
        splits: int,
    ) -> None:
        pairs, owners = (routes.pairs, routes.owners) if routes else (None, None)
        count, rows = len(inputs if pairs is None else pairs), output.shape[1]
        packing = None if isinstance(matrix, Tensor) else matrix.packing
        width, groups = (packing.width, packing.groups.size) if packing else (inputs.shape[1], 0)
        matrices.multiply_tiles[(math.ceil(count / tiles.inputs) * math.ceil(rows / tiles.rows), splits)](
            inputs, *_tensors(matrix), pairs, owners, bias, output,
            *_expert_strides(matrix), output.stride(0),
            count, rows, inputs.shape[1], width, groups, len(output) // len(inputs),
            math.ceil(width / (splits * tiles.columns)) * tiles.columns, **_constants(packing),
            BLOCK_INPUTS=tiles.inputs, BLOCK_ROWS=tiles.rows, BLOCK_COLUMNS=tiles.columns,
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip

    def _tiles(self, inputs: int, like: Tensor, dense: bool) -> _Tiles:
        roomy = self.shared_memory_bytes >= ROOMY_SHARED_MEMORY_BYTES
        if like.element_size() == 4:  # which the matrix units do not multiply exactly
            return _Tiles(inputs, 32, 32 if dense else TILE_COLUMNS, 4 if inputs <= 32 else 8, 2)
        if inputs < 64:
            return _Tiles(inputs, 64, TILE_COLUMNS, 4, 3 if dense and not roomy else 4)
        if dense:
            return _Tiles(inputs, 128, 64, inputs // 16, 4 if roomy else 3)
        if inputs == 64:
            return _Tiles(inputs, 64, TILE_COLUMNS, 4, 3)
        return _Tiles(inputs, 128, TILE_COLUMNS, 8, 3 if roomy else 2)


def _pairs_run_alone(tokens: int, pairs: int, experts: int) -> bool:
    """While few pairs share an expert, reading some twice costs less than sorting and mostly empty tiles."""
    return tokens == 1 or 2 * pairs <= experts


def _expert_tile(pairs: int, experts: int) -> int:
    """With room for more than the mean, so that most experts are read once."""
    return next((size for size in _INPUT_TILES if 3 * pairs <= 2 * size * experts), MAX_TILE_ROWS)


def _route(chosen: Tensor, experts: int, dense: bool) -> _Routes:
    tokens, chosen = len(chosen), chosen.contiguous().view(-1)
    size = _expert_tile(len(chosen), experts)
    if not dense and _pairs_run_alone(tokens, len(chosen), experts):
        return _Routes(chosen, size, None, None)
    owners = chosen.new_empty(len(chosen) // size + experts, dtype=torch.int32)
    pairs = owners.new_empty(len(owners) * size)
    routing.sort_pairs[(experts,)](chosen, pairs, owners, len(chosen), experts, size, _BLOCK)
    return _Routes(chosen, size, pairs, owners)


def _moved(inputs: Tensor, section: PackedMatrix, chosen: Tensor | None, fan_out: int) -> Tensor:
    if not section.packing.orders:
        return inputs
    orders, width = section.orders, section.packing.width
    output = inputs.new_empty(len(inputs) * fan_out, width)
    routing.move_columns[(len(output), math.ceil(width / _BLOCK))](
        inputs, orders, chosen, output, orders.stride(0), len(orders), fan_out, inputs.shape[1], width, _BLOCK
    )
    return output


def _expanded(block: PackedMatrix, dtype: torch.dtype) -> Tensor:
    packing, rows, block_rows = block.packing, block.shape[0], 64
    output, tiles = block.words.new_empty((rows, packing.width), dtype=dtype), packing.width // TILE_COLUMNS
    matrices.expand[(tiles, math.ceil(rows / block_rows))](
        *_tensors(block),
        output,
        rows,
        packing.groups.size,
        tiles,
        **_constants(packing),
        BLOCK_ROWS=block_rows,
    )
    return output


def _sum_parts(parts: Tensor, shares: Tensor | None, bias: Tensor | None, output: Tensor) -> None:
    rows, count, width = parts.shape
    routing.sum_parts[(rows, math.ceil(width / _BLOCK))](
        parts, shares, bias, output, output.stride(0), width, count, _BLOCK
    )


def _tensors(matrix: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if isinstance(matrix, Tensor):
        return matrix, None, None
    return matrix.words, matrix.scales, matrix.plane_groups if matrix.packing.uneven else None


def _expert_strides(matrix: Matrix) -> list[int]:
    return [0 if one is None or len(matrix.shape) == 2 else one.stride(0) for one in _tensors(matrix)]


def _constants(packing: Packing | None) -> dict[str, Any]:
    if packing is None:
        return {
            "KIND": "dense",
            "GROUP_SIZE": 0,
            "SHARING": 0,
            "UNEVEN": False,
            "HAS_ZEROS": False,
            "SCALE_WORDS": 0,
        }
    sharing = 1 if packing.uneven else math.gcd(packing.group_size, TILE_COLUMNS) // packing.plane_columns
    return {
        "KIND": packing.kind,
        "GROUP_SIZE": packing.group_size,
        "SHARING": sharing,  # neighbouring planes that always have one scale
        "UNEVEN": packing.uneven,
        "HAS_ZEROS": packing.has_zeros,
        "SCALE_WORDS": packing.scale_words,
    }
