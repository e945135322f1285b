"""Chooses grids and tile sizes for a GPU, and launches the Triton kernels behind `Kernels`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from backends.kernels.batch import Batch
from backends.kernels.interface import FP8_MAX, Q4_STEP_PER_RMS, AttentionParams, KVCache, Norm, RopeTable
from backends.kernels.triton import attention, elementwise, rope_and_cache, sampling
from backends.kernels.triton.hardware import (
    LARGE_SHARED_MEMORY_BYTES,
    LARGEST_SHARED_MEMORY_BYTES,
    next_power_of_two,
)
from loaders.models.ffn import Activation
from loaders.planner.memory import GATHERED_PER_QUERY
from loaders.planner.plan import BLOCK_TOKENS, blocks_for

_LONG_PREFILL_TOKENS = 768
_MIN_GATHER_TOKENS = 256
_GATHERED_TILE_TOKENS = 64
_TILE_HEADS = 16
_MAX_SPLITS = 32
_PROGRAMS_PER_SM = 2  # enough loads in flight to keep the memory bus busy
_MIN_DOT_SIZE = 16


@dataclass(frozen=True)
class TritonKernels:
    num_sms: int
    shared_memory_bytes: int  # the limit for one thread block
    hopper: bool = False  # or later, which brings TMA and programmatic dependent launch

    def add_and_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        num_tokens, width = hidden.shape
        output, block = torch.empty_like(hidden), next_power_of_two(width)
        elementwise.add_and_norm[(num_tokens,)](
            hidden, update, norm.weight, output, norm.epsilon, width, block, update is not None,
            norm.centered, num_warps=min(16, max(1, block // 512)), launch_pdl=self.hopper,
        )  # fmt: skip
        return output

    def rope_and_cache(
        self, qkv: Tensor, norm: Norm | None, rope: RopeTable, slot_mapping: Tensor, cache: KVCache
    ) -> None:
        weight, epsilon, centered = norm or (None, 0.0, False)
        rope_and_cache.rope_and_cache[(len(qkv), math.ceil(qkv.shape[1] / _TILE_HEADS))](
            qkv, weight, rope.cos_sin, slot_mapping, cache.keys, cache.values, epsilon,
            *_head_sizes(qkv, cache), rope.rotary_dim // 2, rope.interleaved,
            norm is not None, centered, cache.format == "FP16", launch_pdl=self.hopper,
        )  # fmt: skip

    def quantize_and_cache(self, qkv: Tensor, slot_mapping: Tensor, cache: KVCache) -> None:
        rope_and_cache.quantize_and_cache[(len(qkv), math.ceil(cache.keys.shape[1] / _TILE_HEADS), 2)](
            qkv, slot_mapping, *cache[1:], *_head_sizes(qkv, cache), cache.format, FP8_MAX, Q4_STEP_PER_RMS
        )

    def paged_attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams
    ) -> Tensor:
        assert queries.stride(0) == (queries.shape[1] + 2 * cache.keys.shape[1]) * queries.shape[2]
        output = queries.new_empty(queries.shape)
        if batch.step.num_decodes:
            self._decode(queries, cache, batch, params, output)
        if batch.step.max_prefill_len:
            self._prefill(queries, cache, batch, params, output)
        return output

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        num_tokens, intermediate, block = gate_up.shape[0], gate_up.shape[1] // 2, 1024
        output = gate_up.new_empty(num_tokens, intermediate)
        grid = (num_tokens, math.ceil(intermediate / block))
        elementwise.act_and_mul[grid](
            gate_up, output, intermediate, block, activation == "gelu_tanh", launch_pdl=self.hopper
        )
        return output

    def sample(self, logits: Tensor, greedy_ids: Tensor, sampling_params: Tensor) -> Tensor:
        (rows, vocab_size), tokens = logits.shape, torch.empty_like(greedy_ids)
        block = min(8192, next_power_of_two(vocab_size))
        blocks = next_power_of_two(math.ceil(vocab_size / block))
        sampling.sample[(rows,)](
            logits, greedy_ids, sampling_params, tokens, vocab_size, block, blocks,
            num_warps=max(1, block // 256),
        )  # fmt: skip
        return tokens

    def _decode(
        self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams, output: Tensor
    ) -> None:
        num_seqs, num_kv_heads = batch.step.num_decodes, cache.keys.shape[1]
        _, num_heads, head_dim = queries.shape
        padded_dim = max(_MIN_DOT_SIZE, next_power_of_two(head_dim))
        # A small batch leaves most SMs idle, so each context is split. The number of splits must not depend
        # on the sequence lengths, because a CUDA graph replays it for any lengths.
        target_programs = _PROGRAMS_PER_SM * self.num_sms
        num_splits = min(_MAX_SPLITS, max(1, target_programs // (num_seqs * num_kv_heads)))
        split_output, lse, tile_bytes, stages = output, None, 16384, 3
        if num_splits > 1:
            tile_bytes, stages = 8192, 5  # few programs, so each needs more loads in flight
            split_output = queries.new_empty((num_seqs, num_heads, num_splits, head_dim), dtype=torch.float32)
            lse = split_output.new_empty(num_seqs, num_heads, num_splits)
        inputs = batch.device
        attention.decode[(num_kv_heads, num_seqs, num_splits)](
            queries, _pointers(cache), inputs.seq_lens, inputs.block_table_starts, inputs.block_tables,
            split_output, lse, params.scale, num_heads, num_kv_heads, head_dim, BLOCK_TOKENS,
            TILE_HEADS=max(_MIN_DOT_SIZE, next_power_of_two(num_heads // num_kv_heads)),
            TILE_TOKENS=_tile_tokens(tile_bytes, padded_dim, queries), PADDED_DIM=padded_dim,
            SPLIT=num_splits > 1, FORMAT=cache.format, SOFT_CAP=params.soft_cap,
            WINDOW=params.sliding_window, num_warps=4, num_stages=stages, launch_pdl=self.hopper,
        )  # fmt: skip
        if num_splits > 1:
            attention.merge_splits[(num_seqs * num_heads,)](
                split_output, lse, output, num_splits, head_dim, _MAX_SPLITS, padded_dim,
                launch_pdl=self.hopper,
            )  # fmt: skip

    def _prefill(
        self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams, output: Tensor
    ) -> None:
        step, inputs, (_, num_heads, head_dim) = batch.step, batch.device, queries.shape
        padded_dim = max(_MIN_DOT_SIZE, next_power_of_two(head_dim))
        tile_tokens = _tile_tokens(16384 if queries.element_size() == 2 else 8192, padded_dim, queries)
        tile_queries, warps, stages = tile_tokens, 4, 2  # fits the 100 KB of consumer GPUs and the A10
        if self.shared_memory_bytes >= LARGE_SHARED_MEMORY_BYTES and queries.element_size() == 2:
            stages = 3
            if step.max_prefill_len >= _LONG_PREFILL_TOKENS and padded_dim <= 128:
                # The block table is read a stage ahead of the keys, so five stages make two buffers.
                tile_queries, warps, stages = 128, 8, 5
                if self.shared_memory_bytes >= LARGEST_SHARED_MEMORY_BYTES and cache.format == "FP16":
                    tile_tokens = 128
        gathered = self._gather(queries, cache, batch) if self.hopper and not params.sliding_window else []
        if gathered:
            # Two such programs fit on an SM.
            tile_queries, tile_tokens, warps, stages = 128, _GATHERED_TILE_TOKENS, 4, 2
        grid = (num_heads, math.ceil(step.max_prefill_len / tile_queries), step.num_seqs - step.num_decodes)
        attention.prefill[grid](
            queries, _pointers(cache), *(gathered or [None, None]), inputs.query_start_loc,
            inputs.seq_lens, inputs.block_table_starts, inputs.block_tables, output, step.num_decodes,
            params.scale, num_heads, cache.keys.shape[1], head_dim, BLOCK_TOKENS,
            tile_queries, tile_tokens, padded_dim,
            "gathered" if gathered else cache.format, params.soft_cap, params.sliding_window,
            num_warps=warps, num_stages=stages, launch_pdl=self.hopper,
        )  # fmt: skip

    def _gather(self, queries: Tensor, cache: KVCache, batch: Batch) -> list[TensorDescriptor]:
        """Copies the prefills' keys and values into contiguous buffers, if that is faster.

        Hopper's TMA then feeds attention a quarter faster than loads through the block table can.
        """
        step, (_, num_kv_heads, _, head_dim) = batch.step, cache.keys.shape
        is_supported = cache.format == "FP16" and queries.element_size() == 2 and head_dim in (64, 128)
        has_memory = self.shared_memory_bytes >= LARGE_SHARED_MEMORY_BYTES
        if not (is_supported and has_memory and step.max_prefill_len >= _MIN_GATHER_TOKENS):
            return []
        seq_lens, tile = batch.host.seq_lens[step.num_decodes :].tolist(), _GATHERED_TILE_TOKENS
        tokens = sum(blocks_for(length) * BLOCK_TOKENS + tile for length in seq_lens)
        if 2 * tokens * num_kv_heads * head_dim > GATHERED_PER_QUERY * queries.numel():
            return []
        halves, inputs = tuple(queries.new_empty(2, tokens, num_kv_heads * head_dim)), batch.device
        attention.gather[(math.ceil(max(seq_lens) / tile), num_kv_heads, len(seq_lens))](
            cache[1:3], halves, inputs.seq_lens, inputs.block_table_starts, inputs.block_tables,
            step.num_decodes, num_kv_heads, head_dim, BLOCK_TOKENS, tile, launch_pdl=True,
        )  # fmt: skip
        return [TensorDescriptor.from_tensor(half, [tile, head_dim]) for half in halves]


def _tile_tokens(tile_bytes: int, padded_dim: int, like: Tensor) -> int:
    return min(64, max(_MIN_DOT_SIZE, tile_bytes // (padded_dim * like.element_size())))


def _head_sizes(qkv: Tensor, cache: KVCache) -> tuple[int, ...]:
    (_, all_heads, head_dim), num_kv_heads = qkv.shape, cache.keys.shape[1]
    padded_half = next_power_of_two(head_dim // 2)
    return all_heads - 2 * num_kv_heads, num_kv_heads, head_dim, BLOCK_TOKENS, _TILE_HEADS, padded_half


def _pointers(cache: KVCache) -> tuple[Tensor | None, ...]:
    return cache[1:3] * 2 if cache.format == "FP16" else cache[1:]
