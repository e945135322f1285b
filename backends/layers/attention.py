"""The KV cache of one shard, in 16 bits or as codes with a scale for each token of each head."""

import torch
from torch import Tensor

from backends.kernels.interface import KVCache
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec
from loaders.planner.plan import BLOCK_TOKENS


def allocate_kv_cache(
    spec: ModelSpec, shard: Shard, pages: int, dtype: torch.dtype, device: torch.device
) -> list[KVCache]:
    """Only page 0 is set, for warm-ups."""
    cache_format, shape = (
        spec.cache_format,
        (shard.layers.size, 2, pages, shard.kv_heads.size, BLOCK_TOKENS),
    )
    width = spec.head_dim // (2 if cache_format == "Q4" else 1)
    parts = [
        torch.empty(*shape, width, dtype=dtype if cache_format == "FP16" else torch.uint8, device=device)
    ]
    if cache_format != "FP16":
        parts.append(torch.empty(shape, dtype=torch.float32, device=device))
    for part in parts:
        part[:, :, 0] = 0
    return [
        KVCache(cache_format, *(half for part in parts for half in part[layer]))
        for layer in range(shard.layers.size)
    ]


def mixing_matrix(head_dim: int) -> Tensor:
    """An orthogonal matrix that spreads every channel over many: Hadamard blocks with random signs.

    Keys have a few channels far larger than the rest, which would use up a scale's whole range. Mixing
    queries and keys alike leaves their products as they were, and the result is unmixed afterwards.
    """
    block = torch.ones(1, 1)
    while head_dim % (2 * len(block)) == 0:
        block = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, block)
    signs = 2 * torch.randint(2, (head_dim, 1), generator=torch.Generator().manual_seed(0)) - 1
    return signs * torch.kron(torch.eye(head_dim // len(block)), block)
