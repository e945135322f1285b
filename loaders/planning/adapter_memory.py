"""What a model's LoRA adapters take. Each matrix of a shard has all of them stacked into one pair."""

from collections.abc import Mapping
from itertools import zip_longest

from loaders.model.architecture import Architecture
from loaders.model.tensors import ROLES, matrix_slice
from loaders.model.weight_format import Role
from loaders.planning.plan import Shard

RANK_MULTIPLE = 8

_OWNER_BYTES = 8  # which adapter a rank belongs to

StackedRanks = Mapping[Role, tuple[int, ...]]  # layer by layer; empty if there is no adapter


def stacked_ranks(architecture: Architecture) -> StackedRanks:
    """Every part of a matrix has ranks of its own, also where the checkpoint holds the parts as one."""
    if not architecture.adapters:
        return {}
    stacked = {}
    for role in ROLES:
        parts = matrix_slice(architecture, Shard.whole(architecture), 0, role).parts
        ranks = [adapter.ranks.get(name, ()) for adapter in architecture.adapters for name, _ in parts]
        totals = map(sum, zip_longest(*ranks, fillvalue=0))
        stacked[role] = tuple(-(-total // RANK_MULTIPLE) * RANK_MULTIPLE for total in totals)
    return stacked


def adapters_bytes(architecture: Architecture, ranks: StackedRanks, shard: Shard, element_bytes: int) -> int:
    if not ranks:
        return 0
    queries, keys = (heads.size * architecture.head_size for heads in (shard.heads, shard.kv_heads))
    # The other side of each matrix is the hidden size.
    sides: dict[Role, int] = {
        "query_key_value": queries + 2 * keys,
        "attention_output": queries,
        "gate_up": 2 * shard.mlp_channels.size,
        "down": shard.mlp_channels.size,
    }
    return sum(
        sum(ranks[role][shard.layers.start : shard.layers.stop])
        * ((side + architecture.hidden_size) * element_bytes + _OWNER_BYTES)
        for role, side in sides.items()
    )


def largest_rank(ranks: StackedRanks, shard: Shard) -> int:
    spans = (by_layer[shard.layers.start : shard.layers.stop] for by_layer in ranks.values())
    return max(map(max, filter(None, spans)), default=0)
