"""Chooses and launches the attention kernels for a step."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from backends.kernels.batch import Batch
from backends.kernels.interface import AttentionParams, KVCache
from backends.kernels.triton import attention, attention_hopper
from backends.kernels.triton.attention_plan import DecodePlan, DecodePlanner
from backends.kernels.triton.attention_tiles import (
    FEW_SPLITS,
    TMA_TILES,
    decode_tiles,
    max_splits,
    merge_splits,
    prefill_splits,
    prefill_tiles,
)
from backends.kernels.triton.hardware import padded
from loaders.planner.attention_memory import MAX_SPLITS, max_partials
from loaders.planner.plan import BLOCK_TOKENS

_PROGRAMS_PER_SM = 2  # enough loads in flight to keep the memory bus busy
_MERGE_TILE_ELEMENTS = 4096
_BOX_SHAPE = [1, BLOCK_TOKENS, attention_hopper.BOX_DIMS.value]
_BOX_LAYOUT = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)
_TMA_REGISTERS = 168  # for each thread of three warpgroups, before the loading warp gives up its share


@dataclass(frozen=True)
class PagedAttention:
    num_sms: int
    shared_memory_bytes: int
    hopper: bool

    def forward(self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams) -> Tensor:
        output = queries.new_empty(queries.shape)
        if batch.step.num_decodes:
            self._decode(queries, cache, batch, params, output)
        if batch.step.max_prefill_len:
            self._prefill(queries, cache, batch, params, output)
        return output

    def _decode(
        self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams, output: Tensor
    ) -> None:
        """Tiles for shared keys take twice the registers and shared memory of the others, in every program.

        Once a batch has more programs than then fit on the GPU at once, they get a launch of their own.
        """
        (_, num_heads, head_dim), num_kv_heads = queries.shape, cache.keys.shape[1]
        queries_per_kv, num_programs = num_heads // num_kv_heads, batch.step.num_decodes * num_kv_heads
        tiles = decode_tiles(queries, cache, is_small_batch=num_programs <= self.num_sms)
        tile_members = tiles.rows // queries_per_kv
        separates = tile_members > 1 and num_programs > _PROGRAMS_PER_SM * self.num_sms
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "launch_pdl": self.hopper}
        split = self.split_decodes(output, batch, params, num_kv_heads, tile_members, tiles.tokens, separates)
        with split as (plan, partials, lse):
            arguments = (
                queries, queries.stride(0), cache_pointers(cache), plan.members, batch.device.block_tables,
                output, partials, lse, params.scale, params.sinks, num_heads, num_kv_heads, head_dim,
                BLOCK_TOKENS, tiles.rows, tiles.tokens, padded(head_dim), cache.format, params.soft_cap,
                params.sliding_window,
            )  # fmt: skip
            if separates:
                grid = (max(1, _PROGRAMS_PER_SM * self.num_sms // num_kv_heads) * num_kv_heads,)
                attention.decode_shared[grid](plan.shared_items, plan.num_shared_items, *arguments, **options)
            attention.decode[(len(plan.items) * num_kv_heads,)](
                plan.items, *arguments, padded(queries_per_kv), tile_members > 1 and not separates, **options
            )

    @contextmanager
    def split_decodes(
        self,
        output: Tensor,
        batch: Batch,
        params: AttentionParams,
        programs_per_item: int,
        tile_members: int,
        tile_tokens: int,
        separates_shared: bool = False,
    ) -> Iterator[tuple[DecodePlan, Tensor, Tensor]]:
        """Gives a decode kernel its plan and its partial results, and then merges those into `output`."""
        num_decodes, (_, num_heads, head_dim) = batch.step.num_decodes, output.shape
        target_items = min(
            _PROGRAMS_PER_SM * self.num_sms // programs_per_item,
            max_partials(num_heads, head_dim) // (tile_members * (2 if separates_shared else 1)),
        )
        planner = DecodePlanner(
            max(1, target_items), max_splits(head_dim), tile_members, tile_tokens, params.sliding_window,
            params.first_position, separates_shared,
        )  # fmt: skip
        plan = batch.derive(planner)
        splits = min(planner.max_extra_items * min(num_decodes, tile_members), 2 * MAX_SPLITS * num_decodes)
        partials, lse = _new_partials(output, 2 * num_decodes + splits)
        yield plan, partials, lse
        tile_splits = merge_splits(2 * planner.target_items // num_decodes, head_dim)
        self.merge(partials, lse, plan.members, output, range(num_decodes), 0, tile_splits)

    def _prefill(
        self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams, output: Tensor
    ) -> None:
        assert not params.first_position
        step, inputs, (_, num_heads, head_dim) = batch.step, batch.device, queries.shape
        num_kv_heads = cache.keys.shape[1]
        uses_tma = self._supports_tma(queries, cache) and params.lookahead is None
        if uses_tma:
            tiles = TMA_TILES[head_dim]
        else:
            tiles = prefill_tiles(queries, cache, step.max_prefill_len, self.shared_memory_bytes)
        tokens, tile_queries = range(step.num_decodes, step.num_tokens), tiles.rows * num_kv_heads / num_heads
        context_len = int(batch.host.seq_lens[step.num_decodes :].max())
        num_splits = prefill_splits(
            num_kv_heads * tiles.dim_splits * math.ceil(len(tokens) / tile_queries),
            min(context_len, params.sliding_window or context_len),
            min(max_splits(head_dim), max_partials(num_heads, head_dim) // len(tokens)),
            self.num_sms,
        )
        row_tiles = math.ceil(step.max_prefill_len * (num_heads // num_kv_heads) / tiles.rows)
        partials, lse = _new_partials(queries, len(tokens) * num_splits if num_splits > 1 else 1)
        grid = num_kv_heads * tiles.dim_splits * num_splits, row_tiles, step.num_seqs - step.num_decodes
        arguments = (
            inputs.query_start_loc, inputs.seq_lens, inputs.block_table_starts, inputs.block_tables, output,
            partials, lse, step.num_decodes, num_splits, params.scale, params.sinks, num_heads, num_kv_heads,
            head_dim,
        )  # fmt: skip
        if uses_tma:
            attention_hopper.prefill_with_tma[grid](
                queries, queries.stride(0), _descriptor(cache.keys), _descriptor(cache.values), *arguments,
                tiles.tokens, tiles.dim_splits, tiles.stages, params.soft_cap, params.sliding_window,
                num_warps=tiles.warps, maxnreg=_TMA_REGISTERS, launch_pdl=True,
            )  # fmt: skip
        else:
            attention.prefill[grid](
                queries, queries.stride(0), cache_pointers(cache), *arguments, BLOCK_TOKENS, tiles.rows,
                tiles.tokens, padded(head_dim), tiles.dim_splits, cache.format, params.soft_cap,
                params.sliding_window, lookahead=params.lookahead, num_warps=tiles.warps,
                num_stages=tiles.stages, launch_pdl=self.hopper,
            )  # fmt: skip
        if num_splits > 1:
            self.merge(partials, lse, None, output, tokens, num_splits, FEW_SPLITS)

    def _supports_tma(self, queries: Tensor, cache: KVCache) -> bool:
        fits = cache.format == "FP16" and queries.element_size() == 2 and queries.shape[2] in TMA_TILES
        # Later generations have TMA too, but not Hopper's warpgroup products.
        return fits and self.hopper and triton.runtime.driver.active.get_current_target().arch == 90

    def merge(
        self,
        partials: Tensor,
        lse: Tensor,
        members: Tensor | None,
        output: Tensor,
        tokens: range,
        num_splits: int,
        tile_splits: int,
    ) -> None:
        _, num_heads, head_dim = output.shape
        tile_dims = min(padded(head_dim), _MERGE_TILE_ELEMENTS // tile_splits)
        tile_heads = _MERGE_TILE_ELEMENTS // (tile_splits * tile_dims)
        grid = len(tokens), math.ceil(num_heads / tile_heads), math.ceil(head_dim / tile_dims)
        attention.merge_partials[grid](
            partials, lse, members, output, tokens.start, num_splits, num_heads, head_dim, tile_splits,
            tile_heads, tile_dims, launch_pdl=self.hopper,
        )  # fmt: skip


def _new_partials(queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
    partials = queries.new_empty((count, *queries.shape[1:]), dtype=torch.float32)
    return partials, partials.new_empty(partials.shape[:2])


def _descriptor(blocks: Tensor) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(blocks.flatten(0, 1), _BOX_SHAPE, _BOX_LAYOUT)


def cache_pointers(cache: KVCache) -> tuple[Tensor | None, ...]:
    return cache[1:3] * 2 if cache.format == "FP16" else cache[1:]
