"""Divides the memory that the placements leave: first among the limits, then among larger KV caches."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from loaders.devices.device import GIB
from loaders.planner.placement import Placement, capacity_bytes
from loaders.planner.plan import BLOCK_TOKENS, ReplicaPlan
from loaders.planner.request import CONTEXT_STEP_TOKENS, LONG_CONTEXT_TOKENS, USEFUL_TOKENS, Demand
from loaders.planner.sharding import Candidate, reestimate
from loaders.settings.model import DEFAULT_CHUNK_SIZE

_MIN_GROWTH = 1.25  # resizing a KV cache pauses its streams and empties its prefix cache
_LONG_CHUNK_GPU_BYTES = 64 * GIB  # A smaller GPU is slower too, so a long chunk would stall its streams.


class _Claim(NamedTuple):
    """A claim on memory that grows in steps. It is known to fit at step 0."""

    demand: Demand
    max_steps: int
    bytes_at: Callable[[int], Mapping[int, int]]  # from a number of steps to bytes by device index


class _Phase(NamedTuple):
    """One way in which all models' limits grow together. A demand is unchanged at step 0."""

    max_steps: Callable[[Demand], int]
    grow: Callable[[Demand, int], Demand]


def extend_limits(placements: Sequence[Placement]) -> list[Placement]:
    """Raises each max_seq_len that was left unset towards the model's own, then chunk sizes and pools."""
    phases = [_longer_contexts(), _longer_chunks()]
    if any(placement.demand.pools.has_pools for placement in placements):
        phases = [
            _longer_contexts(USEFUL_TOKENS),
            _useful_pools(),
            _longer_contexts(LONG_CONTEXT_TOKENS),
            _longer_contexts_and_more_sequences(),
            _longer_contexts(),  # Less than one more sequence's worth of memory may be left.
            _longer_chunks(),
            _more_sequences(),
        ]
    for phase in phases:
        placements = _run_phase(phase, placements)
    # What was set aside for KV caches is divided anew, by the rule that also applies once the models run.
    return [Placement(demand.with_load(0), replicas) for demand, replicas in placements]


def _longer_contexts(max_tokens: int | None = None) -> _Phase:
    def max_steps(demand: Demand) -> int:
        longest = demand.with_context(max_tokens or demand.max_context_tokens)
        return _steps_for(longest.context_tokens - demand.context_tokens)

    return _Phase(
        max_steps, lambda demand, steps: demand.with_context(demand.context_tokens + _tokens_of(steps))
    )


def _longer_chunks() -> _Phase:
    """Each expert gets few of a chunk's tokens, so a short chunk leaves the experts' GEMMs memory-bound."""

    def max_steps(demand: Demand) -> int:
        devices = [budget.device for budget in demand.budgets]
        are_fast = all(
            own.runs_triton and not own.is_integrated and own.total_bytes >= _LONG_CHUNK_GPU_BYTES
            for own in devices
        )
        return int(bool(demand.spec.moe) and are_fast and not (demand.current or demand.leaves_room))

    def grow(demand: Demand, steps: int) -> Demand:
        pools = replace(demand.pools, default_chunk_size=2 * DEFAULT_CHUNK_SIZE)
        return replace(demand, pools=pools) if steps else demand

    return _Phase(max_steps, grow)


def _useful_pools() -> _Phase:
    return _Phase(lambda demand: demand.pools.useful_sequences, Demand.with_sequences)


def _longer_contexts_and_more_sequences() -> _Phase:
    """The pools first catch up with the KV cache that the context needs anyway. Then both grow."""

    def max_steps(demand: Demand) -> int:
        may_grow = demand.with_context(demand.max_context_tokens) is not demand
        return _steps_for(demand.max_context_tokens) if may_grow else 0

    def grow(demand: Demand, steps: int) -> Demand:
        tokens = _tokens_of(steps)
        return demand.with_context(tokens).with_sequences(demand.pools.sequences_for(tokens))

    return _Phase(max_steps, grow)


def _more_sequences() -> _Phase:
    """Every model sets aside KV cache here, so that one model's pools leave the others their share."""
    return _Phase(
        lambda demand: _steps_for(max(demand.pools.max_load_tokens, demand.usable_cache_tokens)),
        lambda demand, steps: demand.with_load(_tokens_of(steps)),
    )


def _steps_for(tokens: int) -> int:
    return -(-tokens // CONTEXT_STEP_TOKENS)


def _tokens_of(steps: int) -> int:
    return steps * CONTEXT_STEP_TOKENS


def _run_phase(phase: _Phase, placements: Sequence[Placement]) -> list[Placement]:
    def grown(placement: Placement, steps: int) -> Placement:
        if (demand := phase.grow(placement.demand, steps)) is placement.demand:
            return placement
        return Placement(demand, tuple(reestimate(demand, candidate) for candidate in placement.replicas))

    def claim(placement: Placement) -> _Claim:
        demand = placement.demand
        return _Claim(demand, phase.max_steps(demand), lambda steps: grown(placement, steps).required_bytes())

    return list(map(grown, placements, _grow_evenly([claim(placement) for placement in placements])))


def size_caches(placements: Sequence[Placement], anew: Set[str]) -> list[tuple[ReplicaPlan, ...]]:
    """Returns each model's replicas. KV caches that share a device grow by the same number of tokens.

    The running models with ids in `anew` are resized even for a small gain.
    """

    def replica(demand: Demand, candidate: Candidate, extra_blocks: int) -> ReplicaPlan:
        tokens = demand.required_cache_tokens + extra_blocks * BLOCK_TOKENS
        shards = tuple(estimate.with_cache(tokens) for estimate in candidate.estimates)
        return ReplicaPlan(shards, candidate.tp_size, tokens)

    def bytes_at(demand: Demand, candidate: Candidate, extra_blocks: int) -> dict[int, int]:
        shards = replica(demand, candidate, extra_blocks).shards
        return {shard.device.index: shard.planned_bytes for shard in shards}

    claims = [
        _Claim(demand, _max_extra_blocks(demand), partial(bytes_at, demand, candidate))
        for demand, candidates in placements
        for candidate in candidates
    ]
    extra_blocks = iter(_grow_evenly(claims))
    sized = [
        [replica(demand, candidate, next(extra_blocks)) for candidate in candidates]
        for demand, candidates in placements
    ]
    return _avoid_needless_resizes([demand for demand, _ in placements], sized, anew)


def _avoid_needless_resizes(
    demands: Sequence[Demand], sized: Sequence[Sequence[ReplicaPlan]], anew: Set[str]
) -> list[tuple[ReplicaPlan, ...]]:
    """Free memory varies between readings, so a running KV cache shrinks only if another model needs that."""
    settled = [None if demand.model.id in anew else demand.current for demand in demands]
    pairs = [
        list(zip(old.replicas if old else [None] * len(new), new, strict=True))
        for old, new in zip(settled, sized, strict=True)
    ]

    def is_reallocated(old: ReplicaPlan | None, new: ReplicaPlan) -> bool:
        if old is None or new.cache_tokens > _MIN_GROWTH * old.cache_tokens:
            return True
        # These bytes change with the LoRA adapters, and changing those empties the KV cache anyway.
        return _non_cache_bytes(old) != _non_cache_bytes(new)

    reallocated = [new for model in pairs for old, new in model if is_reallocated(old, new)]
    contested = {index for replica in reallocated for index in replica.device_indices}
    contested.update(*(demand.reservation.new_devices for demand in demands))

    def choose(old: ReplicaPlan | None, new: ReplicaPlan) -> ReplicaPlan:
        if old is None or is_reallocated(old, new):
            return new
        return new if new.cache_tokens < old.cache_tokens and contested & new.device_indices else old

    return [tuple(choose(old, new) for old, new in model) for model in pairs]


def _non_cache_bytes(replica: ReplicaPlan) -> list[tuple[int, int]]:
    return [(shard.weights_bytes, shard.overhead_bytes) for shard in replica.shards]


def _max_extra_blocks(demand: Demand) -> int:
    return max(0, demand.usable_cache_tokens - demand.required_cache_tokens) // BLOCK_TOKENS


def _grow_evenly(claims: Sequence[_Claim]) -> list[int]:
    """Returns each claim's steps. All grow together, and each stops at its own limit or at a full device."""
    capacities = capacity_bytes([claim.demand for claim in claims])
    budgets = [{budget.device.index: budget.bytes for budget in claim.demand.budgets} for claim in claims]
    growing = set(range(len(claims)))
    steps = [0] * len(claims)
    final_bytes: Counter[int] = Counter()

    def stopped_at(level: int) -> set[int]:
        taken = {index: claims[index].bytes_at(level) for index in growing}
        totals = final_bytes.copy()
        for by_device in taken.values():
            totals.update(by_device)
        return {
            index
            for index, by_device in taken.items()
            if level > claims[index].max_steps
            or any(
                totals[device] > capacities[device] or own_bytes > budgets[index][device]
                for device, own_bytes in by_device.items()
            )
        }

    while growing:
        levels = range(min(claims[index].max_steps for index in growing) + 2)
        too_high = bisect_left(levels, True, lo=1, key=lambda level: bool(stopped_at(level)))
        # A claim at its own limit takes no further step, which may leave enough memory for the others.
        stopped = stopped_at(too_high)
        at_limit = {index for index in stopped if too_high > claims[index].max_steps}
        for index in at_limit or stopped:
            steps[index] = too_high - 1
            final_bytes.update(claims[index].bytes_at(steps[index]))
            growing.remove(index)
    return steps
