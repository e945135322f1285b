"""Allocates what a shard's layers keep between steps: keys and values in blocks, and recurrent states."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from backends.kernels.interface import IndexedCache, KVCache, RecurrentCache
from backends.protocol.transfers import PoolKind
from loaders.models.mixers import Attention, KVCacheSpec, StateSpec
from loaders.models.shard import Shard
from loaders.models.spec import CacheFormat, ModelSpec
from loaders.planner.plan import BLOCK_TOKENS, EngineLimits

LayerCache = KVCache | IndexedCache | RecurrentCache
PoolTensors = list[tuple[PoolKind, Tensor]]  # Each is [layers, blocks or slots, ...], and contiguous.


@dataclass(frozen=True)
class ShardCache:
    layers: list[LayerCache | None]  # None for a layer without a mixer
    has_window_pool: bool  # If not, sliding-window layers use the blocks of the full pool.
    pools: PoolTensors  # the memory behind `layers` and `ngram_states`
    # The keys count the model's layers, whereas `layers` begins at the shard's first.
    ngram_states: dict[int, RecurrentCache] = field(default_factory=dict, kw_only=True)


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
        if needs := mixer and mixer.cache(shard):
            groups[needs].append(index)

    caches: dict[int, LayerCache] = {}
    pools: PoolTensors = []

    def allocate_states(needs: StateSpec, num_layers: int) -> list[RecurrentCache]:
        shape = num_layers, limits.state_slots
        conv = torch.empty(*shape, *needs.conv_shape, dtype=dtype, device=device)
        state = torch.empty(*shape, *needs.state_shape, dtype=torch.float32, device=device)
        pools.extend([(PoolKind.STATE, conv), (PoolKind.STATE, state)])
        return list(map(RecurrentCache, conv, state))

    for needs, indices in groups.items():
        group: list[KVCache] | list[IndexedCache] | list[RecurrentCache]
        if isinstance(needs, StateSpec):
            group = allocate_states(needs, len(indices))
        else:
            window_blocks = needs.sliding_window and limits.window_blocks(num_blocks)
            tensors = _allocate_blocks(
                needs, len(indices), window_blocks or num_blocks, spec.cache_format, dtype, device
            )
            group = [
                KVCache(spec.cache_format, *(tensor[layer] for tensor in tensors))
                for layer in range(len(indices))
            ]
            pools += [(PoolKind.WINDOW if window_blocks else PoolKind.FULL, each) for each in tensors]
            if indexer := needs.indexer:
                shape = len(indices), num_blocks, BLOCK_TOKENS // indexer.group_tokens, *indexer.group_shape
                pools.append((PoolKind.FULL, index_groups := torch.zeros(shape, dtype=dtype, device=device)))
                group = [
                    IndexedCache(kv, own.flatten(0, 1), limits.max_seq_len)
                    for kv, own in zip(group, index_groups, strict=True)
                ]
        caches.update(zip(indices, group, strict=True))
    for index, mixer in mixers.items():
        if isinstance(mixer, Attention) and mixer.kv_source_layer is not None:
            caches[index] = caches[mixer.kv_source_layer]
    ngram_states = {
        index: allocate_states(ngram.cache(spec.hidden_size), 1)[0]
        for index in mixers
        if (ngram := spec.layers[index].ngram)
    }
    layers = [caches.get(index) for index in mixers]
    return ShardCache(layers, limits.window_tokens > 0, pools, ngram_states=ngram_states)


def _allocate_blocks(
    needs: KVCacheSpec,
    num_layers: int,
    num_blocks: int,
    cache_format: CacheFormat,
    dtype: torch.dtype,
    device: torch.device,
) -> list[Tensor]:
    """Returns keys and values, and any scales. Only block 0 is initialized, because dummy batches read it."""
    shape = (num_layers, num_blocks, needs.num_kv_heads, BLOCK_TOKENS)
    if cache_format == "FP16":
        tensors = [torch.empty(*shape, width, dtype=dtype, device=device) for width in needs.widths]
    else:
        widths = (width // (2 if cache_format == "Q4" else 1) for width in needs.widths)
        tensors = [torch.empty(*shape, width, dtype=torch.uint8, device=device) for width in widths]
        tensors += torch.empty(2, *shape, dtype=torch.float32, device=device)
    for tensor in tensors:
        tensor[:, 0] = 0
    return tensors
