"""Cutting one copy of a model into shards for given devices."""

from collections.abc import Sequence

import msgspec

from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.planner import memory
from loaders.planner.budget import Room
from loaders.planner.demand import Demand
from loaders.planner.memory import largest_rank
from loaders.planner.plan import BLOCK_TOKENS, ReplicaPlan, ShardPlan
from loaders.planner.spans import apportion, divide, divide_aligned

_WORTHWHILE_GAIN = 1.03  # like cards keep equal shards unless unequal ones hold this much more cache


class Piece(msgspec.Struct, frozen=True):
    """A shard in its room, with what it takes there."""

    room: Room
    shard: Shard
    weights_bytes: int
    overhead_bytes: int
    token_bytes: int

    @property
    def spare_bytes(self) -> int:
        return self.room.bytes - self.weights_bytes - self.overhead_bytes

    def with_cache(self, tokens: int) -> ShardPlan:
        cache_bytes = tokens * self.token_bytes
        return ShardPlan(self.room.device, self.shard, self.weights_bytes, cache_bytes, self.overhead_bytes)


class Cut(msgspec.Struct, frozen=True):
    """One replica before its cache is sized. Pieces are in rank order, stage by stage."""

    pieces: tuple[Piece, ...]
    tp_size: int
    cache_tokens: int  # the most that its rooms hold; negative if not even the weights fit

    @property
    def stages(self) -> list[tuple[Piece, ...]]:
        starts = range(0, len(self.pieces), self.tp_size)
        return [self.pieces[start : start + self.tp_size] for start in starts]

    @property
    def device_indices(self) -> list[int]:
        return [piece.room.device.index for piece in self.pieces]


def cut_replica(demand: Demand, rooms: Sequence[Room], tp_size: int) -> Cut:
    """A pipeline in which each `tensor_size` rooms in a row form a stage."""
    stages = [rooms[start : start + tp_size] for start in range(0, len(rooms), tp_size)]
    pieces = [
        piece
        for stage, layers in zip(stages, _divide_layers(demand, stages), strict=True)
        for piece in _cut_stage(demand, stage, layers)
    ]
    return Cut(tuple(pieces), tp_size, _cache_tokens(pieces))


def measure_again(demand: Demand, cut: Cut) -> Cut:
    """The same shards under another max_seq_len, on which their overhead depends."""
    pieces = [_measure(demand, piece.room, piece.shard, cut.tp_size) for piece in cut.pieces]
    return Cut(tuple(pieces), cut.tp_size, _cache_tokens(pieces))


def cut_as_it_stands(demand: Demand, replica: ReplicaPlan) -> Cut:
    rooms = {room.device.index: room for room in demand.rooms}
    pieces = [
        _measure(demand, rooms[plan.device.index], plan.shard, replica.tp_size) for plan in replica.shards
    ]
    return Cut(tuple(pieces), replica.tp_size, _cache_tokens(pieces))


def least_overhead_bytes(demand: Demand, room: Room) -> int:
    """What a device pays for taking part in a split, however small its share."""
    nothing = Span(0, 0)
    return _measure(demand, room, Shard(nothing, nothing, nothing, nothing, nothing), 1).overhead_bytes


def _measure(demand: Demand, room: Room, shard: Shard, tp_size: int) -> Piece:
    spec, dtype = demand.spec, demand.dtype
    leads, rank = shard.is_leader(spec), largest_rank(demand.adapter_ranks, shard)
    return Piece(
        room,
        shard,
        demand.shard_weights_bytes(shard) + leads * demand.draft_weights_bytes,
        memory.overhead_bytes(
            spec,
            shard,
            dtype,
            demand.limits,
            room.device,
            tp_size,
            demand.links_through_host,
            rank,
        ),
        memory.cache_bytes_per_token(spec, shard, dtype) + leads * demand.draft_token_bytes,
    )


def _cache_tokens(pieces: Sequence[Piece]) -> int:
    return min(piece.spare_bytes // piece.token_bytes for piece in pieces) // BLOCK_TOKENS * BLOCK_TOKENS


def _divide_layers(demand: Demand, stages: Sequence[Sequence[Room]]) -> list[Span]:
    """In proportion to what each stage has left beside its overhead, embedding and head."""
    layers = demand.spec.num_layers
    if len(stages) == 1:
        return [Span(0, layers)]
    # A span of no layers weighs just those fixed costs, which depend on its place in the pipeline.
    places = [0, *[1] * (len(stages) - 2), layers]
    spare_bytes = [
        sum(piece.spare_bytes for piece in _cut_by_room(demand, stage, Span(place, place)))
        for stage, place in zip(stages, places, strict=True)
    ]
    if demand.draft_token_bytes:  # the draft's cache lies with the last stage, however few layers that has
        layers_bytes = demand.shard_weights_bytes(Shard.full(demand.spec))
        tokens = _likely_tokens(demand, (sum(spare_bytes) - layers_bytes) // demand.token_bytes)
        spare_bytes[-1] -= tokens * demand.draft_token_bytes
    return divide(Span(0, layers), spare_bytes)


def _likely_tokens(demand: Demand, fitting_tokens: int) -> int:
    return min(max(fitting_tokens, demand.required_cache_tokens), demand.ample_cache_tokens)


def _cut_stage(demand: Demand, rooms: Sequence[Room], layers: Span) -> list[Piece]:
    plain = _cut_by_room(demand, rooms, layers)
    plain_tokens = _cache_tokens(plain)
    if len(rooms) == 1 or plain_tokens >= demand.ample_cache_tokens:
        return plain
    rebalanced = _rebalance(demand, plain)
    to_beat = (
        plain_tokens * _WORTHWHILE_GAIN if plain_tokens >= demand.required_cache_tokens else plain_tokens
    )
    return rebalanced if _cache_tokens(rebalanced) > to_beat else plain


def _cut_by_room(demand: Demand, rooms: Sequence[Room], layers: Span) -> list[Piece]:
    weights = [room.bytes for room in rooms]
    return _assemble(demand, rooms, layers, _divide_heads(demand.spec, weights), weights)


def _rebalance(demand: Demand, plain: Sequence[Piece]) -> list[Piece]:
    """Heads come in coarse steps and bring their cache along. Channels and vocabulary fill the gaps."""
    layers = plain[0].shard.layers
    net_bytes = [piece.room.bytes - piece.overhead_bytes for piece in plain]
    leads = plain[0].shard.is_leader(demand.spec)
    left_for_cache = sum(piece.spare_bytes for piece in plain)
    if leads and demand.spec.draft:
        tokens = _likely_tokens(demand, left_for_cache // sum(piece.token_bytes for piece in plain))
        net_bytes[0] -= demand.draft_weights_bytes + tokens * demand.draft_token_bytes
        left_for_cache -= tokens * demand.draft_token_bytes
    heads = _divide_heads(demand.spec, net_bytes)
    attention = [Shard(layers, queries, keys, Span(0, 0), Span(0, 0)) for queries, keys in heads]
    token_bytes = [memory.cache_bytes_per_token(demand.spec, part, demand.dtype) for part in attention]

    tokens = _likely_tokens(demand, left_for_cache // sum(token_bytes))
    gaps = [
        net - demand.shard_weights_bytes(part) - tokens * per_token
        for net, part, per_token in zip(net_bytes, attention, token_bytes, strict=True)
    ]
    return _assemble(demand, [piece.room for piece in plain], layers, heads, gaps)


def _assemble(
    demand: Demand,
    rooms: Sequence[Room],
    layers: Span,
    heads: Sequence[tuple[Span, Span]],
    weights: Sequence[int],
) -> list[Piece]:
    channels = divide_aligned(demand.spec.intermediate_size, weights, demand.alignment)
    vocabulary = divide_aligned(demand.spec.vocab_size, weights, demand.alignment)
    return [
        _measure(demand, room, Shard(layers, *heads[rank], channels[rank], vocabulary[rank]), len(rooms))
        for rank, room in enumerate(rooms)
    ]


def _divide_heads(spec: ModelSpec, weights: Sequence[int]) -> list[tuple[Span, Span]]:
    """Each shard's query heads and KV heads."""
    group = spec.num_queries_per_kv
    if len(weights) <= spec.num_kv_heads:
        kv_spans = divide(Span(0, spec.num_kv_heads), weights)
        return [(Span(span.start * group, span.stop * group), span) for span in kv_spans]

    heads: list[tuple[Span, Span]] = []
    for kv_head, sharers in enumerate(apportion(len(weights), [1] * spec.num_kv_heads)):
        queries = divide(Span(kv_head * group, (kv_head + 1) * group), weights[len(heads) :][:sharers])
        heads += [(span, Span(kv_head, kv_head + 1)) for span in queries]
    return heads
