"""Dividing the room that the placements leave: first to longer contexts, then to larger caches."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from loaders.planner.demand import SHORTEST_CONTEXT_TOKENS, Demand, whole_pages
from loaders.planner.placement import Placement, capacity_bytes
from loaders.planner.plan import BLOCK_TOKENS, ReplicaPlan
from loaders.planner.sharding import Cut, measure_again

_WORTHWHILE_GROWTH = 1.25  # resizing a cache pauses its streams and forgets its prefixes


class _Claim(NamedTuple):
    """Something that grows in steps, and fits at step 0."""

    most_steps: int
    bytes_at: Callable[[int], Mapping[int, int]]  # by device
    demand: Demand


def lengthen_contexts(placements: Sequence[Placement]) -> list[Placement]:
    """Raises each max_seq_len that was left unset toward the model's own."""

    def lengthened(placement: Placement, steps: int) -> Placement:
        demand = placement.demand.with_context(
            placement.demand.context_tokens + steps * SHORTEST_CONTEXT_TOKENS
        )
        return Placement(demand, tuple(measure_again(demand, cut) for cut in placement.layout))

    def claim(placement: Placement) -> _Claim:
        missing_tokens = placement.demand.longest_context_tokens - placement.demand.context_tokens
        most_steps = 0 if placement.demand.standing else -(-missing_tokens // SHORTEST_CONTEXT_TOKENS)
        return _Claim(
            most_steps, lambda steps: lengthened(placement, steps).claimed_bytes(), placement.demand
        )

    return list(map(lengthened, placements, _grow_evenly([claim(placement) for placement in placements])))


def size_caches(placements: Sequence[Placement]) -> list[tuple[ReplicaPlan, ...]]:
    """Each model's replicas. Caches that share a device grow by the same number of tokens."""

    def replica(demand: Demand, cut: Cut, extra_pages: int) -> ReplicaPlan:
        tokens = demand.required_cache_tokens + extra_pages * BLOCK_TOKENS
        return ReplicaPlan(tuple(piece.with_cache(tokens) for piece in cut.pieces), cut.tp_size, tokens)

    def bytes_at(demand: Demand, cut: Cut, extra_pages: int) -> dict[int, int]:
        return {shard.device.index: shard.planned_bytes for shard in replica(demand, cut, extra_pages).shards}

    claims = [
        _Claim(_most_extra_pages(demand), partial(bytes_at, demand, cut), demand)
        for demand, layout in placements
        for cut in layout
    ]
    extra_pages = iter(_grow_evenly(claims))
    sized = [[replica(demand, cut, next(extra_pages)) for cut in layout] for demand, layout in placements]
    return _without_needless_resizing([demand for demand, _ in placements], sized)


def _without_needless_resizing(
    demands: Sequence[Demand], sized: Sequence[Sequence[ReplicaPlan]]
) -> list[tuple[ReplicaPlan, ...]]:
    """Free memory is never quite the same twice. A standing cache shrinks only for another's sake."""
    pairs = [
        list(zip(demand.standing.replicas if demand.standing else [None] * len(new), new, strict=True))
        for demand, new in zip(demands, sized, strict=True)
    ]

    def grows(old: ReplicaPlan | None, new: ReplicaPlan) -> bool:
        return old is None or new.cache_tokens > _WORTHWHILE_GROWTH * old.cache_tokens

    def is_renewed(old: ReplicaPlan | None, new: ReplicaPlan) -> bool:
        """Other adapters take other bytes, and taking them up empties the cache anyway."""
        return old is None or grows(old, new) or _bytes_beside_cache(old) != _bytes_beside_cache(new)

    contested = {
        index for model in pairs for old, new in model if is_renewed(old, new) for index in new.device_indices
    }
    contested.update(*(demand.seat.newly_taken for demand in demands))

    def settled(old: ReplicaPlan | None, new: ReplicaPlan) -> ReplicaPlan:
        if old is None or is_renewed(old, new):
            return new
        return new if new.cache_tokens < old.cache_tokens and contested & new.device_indices else old

    return [tuple(settled(old, new) for old, new in model) for model in pairs]


def _bytes_beside_cache(replica: ReplicaPlan) -> list[tuple[int, int]]:
    return [(shard.weights_bytes, shard.overhead_bytes) for shard in replica.shards]


def _most_extra_pages(demand: Demand) -> int:
    usable_tokens = demand.settings.max_batch_size * whole_pages(demand.context_tokens)
    return (
        max(0, min(demand.largest_cache_tokens, usable_tokens) - demand.required_cache_tokens) // BLOCK_TOKENS
    )


def _grow_evenly(claims: Sequence[_Claim]) -> list[int]:
    """Steps for each claim. All grow together, and each stops at its own limit or at a full device."""
    capacities = capacity_bytes([claim.demand for claim in claims])
    budgets = [{room.device.index: room.bytes for room in claim.demand.rooms} for claim in claims]
    growing = set(range(len(claims)))
    steps = [0] * len(claims)
    settled_bytes: Counter[int] = Counter()

    def stopped_at(level: int) -> set[int]:
        taken = {at: claims[at].bytes_at(level) for at in growing}
        totals = settled_bytes.copy()
        for by_device in taken.values():
            totals.update(by_device)
        return {
            at
            for at, by_device in taken.items()
            if level > claims[at].most_steps
            or any(
                totals[index] > capacities[index] or own > budgets[at][index]
                for index, own in by_device.items()
            )
        }

    while growing:
        levels = range(min(claims[at].most_steps for at in growing) + 2)
        too_high = bisect_left(levels, True, lo=1, key=lambda level: bool(stopped_at(level)))
        # A claim that is at its own limit needs no further step, which may leave room for the others.
        stopped = stopped_at(too_high)
        at_limit = {at for at in stopped if too_high > claims[at].most_steps}
        for at in at_limit or stopped:
            steps[at] = too_high - 1
            settled_bytes.update(claims[at].bytes_at(steps[at]))
            growing.remove(at)
    return steps
