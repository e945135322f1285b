"""Tile sizes for the attention kernels, which must fit in a GPU's registers and shared memory."""

import math
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from backends.kernels.interface import KVCache
from backends.kernels.triton.hardware import (
    LARGE_SHARED_MEMORY_BYTES,
    LARGEST_SHARED_MEMORY_BYTES,
    MIN_DOT_SIZE,
    padded,
)
from loaders.planner.attention_memory import MAX_SPLITS, MIN_PREFILL_SPLIT_TOKENS

FEW_SPLITS = 4  # that a merge loads at once when there are many tokens

_LONG_PREFILL_TOKENS = 768


class Tiles(NamedTuple):
    rows: int  # pairs of a token and a query head
    tokens: int  # of keys and values
    warps: int
    stages: int
    dim_splits: int = 1


# By head_dim, for `prefill_with_tma`.
TMA_TILES = {
    64: Tiles(128, 128, 4, 3),
    128: Tiles(128, 128, 4, 3),
    256: Tiles(128, 64, 4, 2),
    512: Tiles(128, 32, 4, 2, dim_splits=2),
}
_WIDE_FLOAT32_TILES = Tiles(MIN_DOT_SIZE, MIN_DOT_SIZE, 8, 1)  # They leave no room to load ahead.


def max_splits(head_dim: int) -> int:
    """Models with wide heads have few of them, so they need more splits to occupy every SM."""
    return MAX_SPLITS // 2 if head_dim <= 128 else MAX_SPLITS


def decode_tiles(queries: Tensor, cache: KVCache, is_small_batch: bool) -> Tiles:
    head_rows, head_bytes = padded(queries.shape[1] // cache.keys.shape[1]), _head_bytes(queries)
    if queries.element_size() == 4:  # There are no registers to spare for more rows.
        tiles = (
            _WIDE_FLOAT32_TILES if queries.shape[2] > 128 else Tiles(0, _tile_tokens(8192, head_bytes), 4, 5)
        )
        return tiles._replace(rows=head_rows)
    # Converting a quantized cache takes registers too.
    rows = max(head_rows, _tile_tokens(16384 if cache.format == "FP16" else 8192, head_bytes))
    if not is_small_batch:
        return Tiles(rows, _tile_tokens(16384, head_bytes), 4, 3)
    # There are few programs, so each needs more loads in flight.
    return Tiles(rows, _tile_tokens(8192 if queries.shape[2] <= 128 else 16384, head_bytes), 4, 5)


def latent_tiles(latent_queries: Tensor, cache: KVCache) -> Tiles:
    """MLA's rows are heads, and every warp holds all their queries in its registers."""
    if latent_queries.element_size() == 4:
        return _WIDE_FLOAT32_TILES
    if cache.format != "FP16":  # Converting it takes registers too.
        return Tiles(MIN_DOT_SIZE, MIN_DOT_SIZE, 4, 5)
    # The splits of a lone decode give an SM only one program, which may then be twice as large.
    return Tiles(MIN_DOT_SIZE, 64, 8, 3) if len(latent_queries) == 1 else Tiles(MIN_DOT_SIZE, 32, 4, 5)


def merge_splits(expected_splits: int, head_dim: int) -> int:
    """Returns how many partial results a merge loads at once. The more, the more programs it needs."""
    return next((size for size in (FEW_SPLITS, 16) if expected_splits <= size), max_splits(head_dim))


def prefill_tiles(queries: Tensor, cache: KVCache, max_prefill_len: int, shared_memory_bytes: int) -> Tiles:
    padded_dim, head_bytes = padded(queries.shape[2]), _head_bytes(queries)
    if queries.element_size() == 4:
        size = _tile_tokens(8192, head_bytes)
        return Tiles(size, size, 4, 2) if padded_dim <= 128 else _WIDE_FLOAT32_TILES
    is_large = shared_memory_bytes >= LARGE_SHARED_MEMORY_BYTES
    is_largest = shared_memory_bytes >= LARGEST_SHARED_MEMORY_BYTES
    if padded_dim > 128 and is_largest:
        # Each of Hopper's warpgroups takes 64 queries, and has the registers for 256 outputs of each.
        return Tiles(128, 64, 8, 3) if padded_dim == 256 else Tiles(128, 32, 8, 3, dim_splits=2)
    if padded_dim <= 128 and is_large and max_prefill_len >= _LONG_PREFILL_TOKENS:
        # The block table is read a stage ahead of the keys, so five stages make two buffers.
        return Tiles(128, 128 if is_largest and cache.format == "FP16" else 64, 8, 5)
    stages = 3 if is_large else 2  # Two fit in the 100 KB of consumer GPUs and the A10.
    size = _tile_tokens(16384, head_bytes)
    if padded_dim == 512 and cache.format == "FP16":
        size = 32  # With a quantized cache, this would spill registers.
    return Tiles(size, size, 4, stages)


@lru_cache
def prefill_splits(num_programs: int, context_len: int, at_most: int, num_sms: int) -> int:
    """A short chunk behind a long context leaves most SMs idle, unless its keys are split among programs."""

    def duration(splits: int) -> float:
        waves = math.ceil(num_programs * splits / num_sms)
        return waves * (context_len / splits + MIN_PREFILL_SPLIT_TOKENS)

    return min(range(1, max(1, min(at_most, context_len // MIN_PREFILL_SPLIT_TOKENS)) + 1), key=duration)


def _head_bytes(queries: Tensor) -> int:
    return padded(queries.shape[2]) * queries.element_size()


def _tile_tokens(tile_bytes: int, head_bytes: int) -> int:
    return min(64, max(MIN_DOT_SIZE, tile_bytes // head_bytes))
