"""Chooses grids and tiles for a chip, and launches the Triton kernels."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from backends.kernels.interface import FP8_LARGEST, Q4_STEP_PER_RMS, Attention, Norm, Rotation
from backends.kernels.triton import attention as attention_kernels
from backends.kernels.triton import elementwise, sampling
from backends.kernels.triton import heads as head_kernels
from backends.kernels.triton.tiles import LARGEST_SHARED_MEMORY_BYTES, ROOMY_SHARED_MEMORY_BYTES, power_of_two
from backends.model.batch import Batch
from backends.model.cache import LayerCache
from loaders.model.architecture import Activation
from loaders.planning.memory import GATHERED_PER_QUERY
from loaders.planning.plan import PAGE_TOKENS, pages_for

_LONG_PREFILL_ROWS = 768
_LEAST_GATHERING_ROWS = 256
_GATHERED_BLOCK_TOKENS = 64
_BLOCK_HEADS = 16
_MAX_PARTS = 32
_PROGRAMS_PER_MULTIPROCESSOR = 2  # enough loads in flight to keep the memory bus busy
_SMALLEST_DOT = 16


@dataclass(frozen=True)
class TritonKernels:
    multiprocessors: int
    shared_memory_bytes: int  # the most that one block may ask for
    hopper: bool = False  # or later: see overlap.py

    def add_and_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        rows, width = hidden.shape
        output, block = torch.empty_like(hidden), power_of_two(width)
        elementwise.add_and_norm[(rows,)](
            hidden, update, norm.weight, output, norm.epsilon, width, block, update is not None,
            norm.centered, num_warps=min(16, max(1, block // 512)), launch_pdl=self.hopper,
        )  # fmt: skip
        return output

    def rotate(
        self, heads: Tensor, norm: Norm | None, rotation: Rotation, slots: Tensor, cache: LayerCache
    ) -> None:
        weight, epsilon, centered = norm or (None, 0.0, False)
        head_kernels.rotate[(len(heads), math.ceil(heads.shape[1] / _BLOCK_HEADS))](
            heads, weight, rotation.table, slots, cache.keys, cache.values, epsilon,
            *_head_sizes(heads, cache), rotation.channels // 2, rotation.interleaved,
            norm is not None, centered, cache.format == "FP16", launch_pdl=self.hopper,
        )  # fmt: skip

    def store_codes(self, heads: Tensor, slots: Tensor, cache: LayerCache) -> None:
        head_kernels.store_codes[(len(heads), math.ceil(cache.keys.shape[1] / _BLOCK_HEADS), 2)](
            heads, slots, *cache[1:], *_head_sizes(heads, cache), cache.format, FP8_LARGEST, Q4_STEP_PER_RMS
        )

    def attend(self, queries: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        assert queries.stride(0) == (queries.shape[1] + 2 * cache.keys.shape[1]) * queries.shape[2]
        output = queries.new_empty(queries.shape)
        if batch.step.decode_rows:
            self._decode(queries, cache, batch, attention, output)
        if batch.step.longest_prefill:
            self._prefill(queries, cache, batch, attention, output)
        return output

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        rows, channels, block = gate_up.shape[0], gate_up.shape[1] // 2, 1024
        output = gate_up.new_empty(rows, channels)
        grid = (rows, math.ceil(channels / block))
        elementwise.activate[grid](
            gate_up, output, channels, block, activation == "gelu_tanh", launch_pdl=self.hopper
        )
        return output

    def sample(self, logits: Tensor, best: Tensor, settings: Tensor) -> Tensor:
        (rows, width), tokens = logits.shape, torch.empty_like(best)
        block = min(8192, power_of_two(width))
        blocks = power_of_two(math.ceil(width / block))
        sampling.sample[(rows,)](
            logits, best, settings, tokens, width, block, blocks, num_warps=max(1, block // 256)
        )
        return tokens

    def _decode(
        self, queries: Tensor, cache: LayerCache, batch: Batch, attention: Attention, output: Tensor
    ) -> None:
        rows, (_, heads, head_size), kv_heads = batch.step.decode_rows, queries.shape, cache.keys.shape[1]
        channels = max(_SMALLEST_DOT, power_of_two(head_size))
        # Few rows leave most of the chip idle, so their contexts are cut into parts. The count must not
        # depend on the lengths: a graph replays it for any.
        wanted_programs = _PROGRAMS_PER_MULTIPROCESSOR * self.multiprocessors
        parts = min(_MAX_PARTS, max(1, wanted_programs // (rows * kv_heads)))
        partial, log_totals, tile_bytes, stages = output, None, 16384, 3
        if parts > 1:
            tile_bytes, stages = 8192, 5  # few programs, so each needs more loads under way
            partial = queries.new_empty((rows, heads, parts, head_size), dtype=torch.float32)
            log_totals = partial.new_empty(rows, heads, parts)
        sections = batch.device
        attention_kernels.decode[(kv_heads, rows, parts)](
            queries, _pointers(cache), sections.context_lengths, sections.page_starts, sections.pages,
            partial, log_totals, attention.scale, heads, kv_heads, head_size, PAGE_TOKENS,
            BLOCK_HEADS=max(_SMALLEST_DOT, power_of_two(heads // kv_heads)),
            BLOCK_TOKENS=_tile_rows(tile_bytes, channels, queries), BLOCK_CHANNELS=channels, SPLIT=parts > 1,
            FORMAT=cache.format, SCORE_CAP=attention.score_cap, WINDOW=attention.window_tokens,
            num_warps=4, num_stages=stages, launch_pdl=self.hopper,
        )  # fmt: skip
        if parts > 1:
            attention_kernels.merge_parts[(rows * heads,)](
                partial, log_totals, output, parts, head_size, _MAX_PARTS, channels, launch_pdl=self.hopper
            )

    def _prefill(
        self, queries: Tensor, cache: LayerCache, batch: Batch, attention: Attention, output: Tensor
    ) -> None:
        step, sections, (_, heads, head_size) = batch.step, batch.device, queries.shape
        channels = max(_SMALLEST_DOT, power_of_two(head_size))
        block_tokens = _tile_rows(16384 if queries.element_size() == 2 else 8192, channels, queries)
        block_rows, warps, stages = block_tokens, 4, 2  # as fits the 100 KB of consumer chips and the A10
        if self.shared_memory_bytes >= ROOMY_SHARED_MEMORY_BYTES and queries.element_size() == 2:
            stages = 3
            if step.longest_prefill >= _LONG_PREFILL_ROWS and channels <= 128:
                # The page table is read a stage ahead of the keys, so five stages make two buffers.
                block_rows, warps, stages = 128, 8, 5
                if self.shared_memory_bytes >= LARGEST_SHARED_MEMORY_BYTES and cache.format == "FP16":
                    block_tokens = 128
        gathered = self._gather(queries, cache, batch) if self.hopper and not attention.window_tokens else []
        if gathered:
            block_rows, block_tokens, warps, stages = (
                128,
                _GATHERED_BLOCK_TOKENS,
                4,
                2,
            )  # two fit a multiprocessor
        grid = (heads, math.ceil(step.longest_prefill / block_rows), step.sequences - step.decode_rows)
        attention_kernels.prefill[grid](
            queries, _pointers(cache), *(gathered or [None, None]), sections.row_starts,
            sections.context_lengths, sections.page_starts, sections.pages, output, step.decode_rows,
            attention.scale, heads, cache.keys.shape[1], head_size, PAGE_TOKENS,
            block_rows, block_tokens, channels,
            "gathered" if gathered else cache.format, attention.score_cap, attention.window_tokens,
            num_warps=warps, num_stages=stages, launch_pdl=self.hopper,
        )  # fmt: skip

    def _gather(self, queries: Tensor, cache: LayerCache, batch: Batch) -> list[TensorDescriptor]:
        """The prompts' keys and values in one piece each, if that pays.

        Hopper's copy engine then feeds attention a quarter faster than loads through the page table can.
        """
        step, (_, kv_heads, _, head_size) = batch.step, cache.keys.shape
        suits = cache.format == "FP16" and queries.element_size() == 2 and head_size in (64, 128)
        is_roomy = self.shared_memory_bytes >= ROOMY_SHARED_MEMORY_BYTES
        if not (suits and is_roomy and step.longest_prefill >= _LEAST_GATHERING_ROWS):
            return []
        lengths, block = batch.host.context_lengths[step.decode_rows :].tolist(), _GATHERED_BLOCK_TOKENS
        tokens = sum(pages_for(length) * PAGE_TOKENS + block for length in lengths)
        if 2 * tokens * kv_heads * head_size > GATHERED_PER_QUERY * queries.numel():
            return []
        halves, sections = tuple(queries.new_empty(2, tokens, kv_heads * head_size)), batch.device
        attention_kernels.gather[(math.ceil(max(lengths) / block), kv_heads, len(lengths))](
            cache[1:3], halves, sections.context_lengths, sections.page_starts, sections.pages,
            step.decode_rows, kv_heads, head_size, PAGE_TOKENS, block, launch_pdl=True,
        )  # fmt: skip
        return [TensorDescriptor.from_tensor(half, [block, head_size]) for half in halves]


def _tile_rows(tile_bytes: int, channels: int, like: Tensor) -> int:
    return min(64, max(_SMALLEST_DOT, tile_bytes // (channels * like.element_size())))


def _head_sizes(heads: Tensor, cache: LayerCache) -> tuple[int, ...]:
    (_, all_heads, head_size), kv_heads = heads.shape, cache.keys.shape[1]
    return (
        all_heads - 2 * kv_heads,
        kv_heads,
        head_size,
        PAGE_TOKENS,
        _BLOCK_HEADS,
        power_of_two(head_size // 2),
    )


def _pointers(cache: LayerCache) -> tuple[Tensor | None, ...]:
    return cache[1:3] * 2 if cache.format == "FP16" else cache[1:]
