"""Tile sizes for the attention kernels, which must fit in a GPU's registers and shared memory."""

import math
from typing import NamedTuple

from torch import Tensor

from backends.kernels.interface import KVCache
from backends.kernels.triton.hardware import (
    LARGE_SHARED_MEMORY_BYTES,
    LARGEST_SHARED_MEMORY_BYTES,
    next_power_of_two,
)

_LONG_PREFILL_TOKENS = 768
_PROGRAMS_PER_SM = 2  # enough loads in flight to keep the memory bus busy
_MIN_SPLIT_ELEMENTS = 8192  # of one head's keys; a smaller split saves less time than its merge costs
_MIN_DOT_SIZE = 16


class Tiles(NamedTuple):
    queries: int  # tokens in a prefill, and heads in a decode
    tokens: int  # of keys and values
    warps: int
    stages: int
    dim_splits: int = 1


# By head_dim. Up to 128, two programs fit on an SM. Heads of 512 would spill registers.
GATHERED_TILES = {64: Tiles(128, 64, 4, 2), 128: Tiles(128, 64, 4, 2), 256: Tiles(128, 64, 8, 2)}
_WIDE_FLOAT32_TILES = Tiles(_MIN_DOT_SIZE, _MIN_DOT_SIZE, 8, 1)  # They leave no room to load ahead.


def padded(size: int) -> int:
    return max(_MIN_DOT_SIZE, next_power_of_two(size))


def max_splits(head_dim: int) -> int:
    """Models with wide heads have few of them, so they need more splits to occupy every SM."""
    return 32 if head_dim <= 128 else 64


def decode_splits(num_contexts: int, head_dim: int, sliding_window: int, num_sms: int) -> int:
    """A small batch leaves most SMs idle, so each context (of one sequence and KV head) is split.

    The number of splits must not depend on the sequence lengths, because a CUDA graph replays it for any.
    """
    splits = min(max_splits(head_dim), max(1, _PROGRAMS_PER_SM * num_sms // num_contexts))
    return (
        min(splits, math.ceil(sliding_window * head_dim / _MIN_SPLIT_ELEMENTS)) if sliding_window else splits
    )


def decode_tiles(queries: Tensor, cache: KVCache, is_split: bool) -> Tiles:
    tile_heads, head_bytes = padded(queries.shape[1] // cache.keys.shape[1]), _head_bytes(queries)
    if queries.element_size() == 4 and queries.shape[2] > 128:
        return _WIDE_FLOAT32_TILES._replace(queries=tile_heads)
    if not is_split:
        return Tiles(tile_heads, _tile_tokens(16384, head_bytes), 4, 3)
    # There are few programs, so each needs more loads in flight.
    return Tiles(tile_heads, _tile_tokens(8192 if queries.shape[2] <= 128 else 16384, head_bytes), 4, 5)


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


def _head_bytes(queries: Tensor) -> int:
    return padded(queries.shape[2]) * queries.element_size()


def _tile_tokens(tile_bytes: int, head_bytes: int) -> int:
    return min(64, max(_MIN_DOT_SIZE, tile_bytes // head_bytes))
