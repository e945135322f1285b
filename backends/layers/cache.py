"""Allocates what a shard's layers keep between steps: keys and values in blocks, and recurrent states."""

from collections import defaultdict
from dataclasses import dataclass

import torch

from backends.kernels.interface import KVCache, RecurrentCache
from loaders.models.mixers import Attention, KVCacheSpec, StateSpec
from loaders.models.shard import Shard
from loaders.models.spec import CacheFormat, ModelSpec
from loaders.planner.plan import BLOCK_TOKENS, EngineLimits

LayerCache = KVCache | RecurrentCache


@dataclass(frozen=True)
class ShardCache:
    layers: list[LayerCache]
    has_window_pool: bool  # If not, sliding-window layers use the blocks of the full pool.


def allocate_cache(
    spec: ModelSpec,
    shard: Shard,
    limits: EngineLimits,
    num_blocks: int,
    dtype: torch.dtype,
    device: torch.device,
) -> ShardCache:
    """Layers with like needs form a cache group, which is one allocation."""
    mixers = {index: spec.layers[index].mixer for index in range(shard.layers.start, shard.layers.stop)}
    groups: defaultdict[KVCacheSpec | StateSpec, list[int]] = defaultdict(list)
    for index, mixer in mixers.items():
        if needs := mixer.cache(shard):
            groups[needs].append(index)

    caches: dict[int, LayerCache] = {}
    for needs, indices in groups.items():
        group: list[KVCache] | list[RecurrentCache]
        if isinstance(needs, StateSpec):
            group = _allocate_states(needs, len(indices), limits.state_slots, dtype, device)
        else:
            pool_blocks = (needs.sliding_window and limits.window_blocks(num_blocks)) or num_blocks
            group = _allocate_blocks(needs, len(indices), pool_blocks, spec.cache_format, dtype, device)
        caches.update(zip(indices, group, strict=True))
    for index, mixer in mixers.items():
        if isinstance(mixer, Attention) and mixer.kv_source_layer is not None:
            caches[index] = caches[mixer.kv_source_layer]
    return ShardCache([caches[index] for index in mixers], limits.window_tokens > 0)


def _allocate_blocks(
    needs: KVCacheSpec,
    num_layers: int,
    num_blocks: int,
    cache_format: CacheFormat,
    dtype: torch.dtype,
    device: torch.device,
) -> list[KVCache]:
    """Only block 0 is initialized, because dummy batches read it."""
    shape = (num_layers, 2, num_blocks, needs.num_kv_heads, BLOCK_TOKENS)
    quantized = cache_format != "FP16"
    width = needs.head_dim // (2 if cache_format == "Q4" else 1)
    tensors = [torch.empty(*shape, width, dtype=torch.uint8 if quantized else dtype, device=device)]
    if quantized:
        tensors.append(torch.empty(shape, dtype=torch.float32, device=device))
    for tensor in tensors:
        tensor[:, :, 0] = 0
    return [
        KVCache(cache_format, *(half for tensor in tensors for half in tensor[layer]))
        for layer in range(num_layers)
    ]


def _allocate_states(
    needs: StateSpec, num_layers: int, num_slots: int, dtype: torch.dtype, device: torch.device
) -> list[RecurrentCache]:
    conv = torch.empty(num_layers, num_slots, *needs.conv_shape, dtype=dtype, device=device)
    state = torch.empty(num_layers, num_slots, *needs.state_shape, dtype=torch.float32, device=device)
    return list(map(RecurrentCache, conv, state))
