"""Places several models on one machine.

The encoders' memory is reserved first. Then each language model gets a minimal placement, the
smallest that its settings allow. A model with a current placement keeps it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loaders.planner.budget import (
    NO_RESERVATION,
    DeviceBudget,
    EncoderShortage,
    Reservation,
    encoder_budgets,
    usable_bytes,
)
from loaders.planner.encoder_memory import encoder_bytes
from loaders.planner.plan import HOST_INDEX, EncoderPlan, device_identity
from loaders.planner.request import Demand, PlanRequest, derive_demands
from loaders.planner.search import Replicas, Search, devices_of, search_space
from loaders.planner.sharding import ShardEstimate, estimate_current


class Placement(NamedTuple):
    demand: Demand
    replicas: Replicas

    @property
    def estimates(self) -> list[ShardEstimate]:
        return [estimate for candidate in self.replicas for estimate in candidate.estimates]

    @property
    def device_indices(self) -> set[int]:
        return set(devices_of(self.replicas))

    def required_bytes(self) -> Counter[int]:
        """The weights, the overhead and the smallest caches, by device index."""
        tokens = self.demand.required_cache_tokens
        return Counter({own.device_index: own.with_cache(tokens).planned_bytes for own in self.estimates})


class PlacementFailure(NamedTuple):
    model_index: int
    demand: Demand
    budgets: list[DeviceBudget]  # what the models before it had left


def can_place(request: PlanRequest) -> bool:
    reservation = reserve_encoders(request)
    return _fits_beside(request, reservation) and not reservation.shortages


def reserve_encoders(request: PlanRequest) -> Reservation:
    """Takes the devices with the most free memory, unless the language models fit only with other choices."""
    first = _reserve(request, {})
    has_choice = len(request.devices) > 1 and first.new_devices - {HOST_INDEX}
    if not has_choice or _fits_beside(request, first):
        return first
    if isinstance(placements := place_minimal(derive_demands(request, NO_RESERVATION)), PlacementFailure):
        return first
    second = _reserve(request, required_bytes(placements))
    return second if not second.shortages and _fits_beside(request, second) else first


def place_minimal(demands: Sequence[Demand]) -> list[Placement] | PlacementFailure:
    """This decides whether the models fit. If they do not, it drops MTP heads, and then lowers limits."""
    outcome = _place_in_any_order(demands)
    for reduce in (Demand.without_mtp, Demand.with_min_limits):
        if isinstance(outcome, PlacementFailure) and (reduced := list(map(reduce, demands))) != list(demands):
            demands, outcome = reduced, _place_in_any_order(reduced)
    return outcome


def capacity_bytes(demands: Sequence[Demand]) -> dict[int, int]:
    """What all language models together may take of each device. The largest autosplit_reserve applies."""
    capacities: dict[int, int] = {}
    for demand in demands:
        for device in (budget.device for budget in demand.budgets):
            usable = usable_bytes(device, demand.settings.autosplit_reserve)
            capacity = max(0, usable - demand.reservation.bytes_on(device))
            capacities[device.index] = min(capacity, capacities.get(device.index, capacity))
    return capacities


def required_bytes(placements: Sequence[Placement]) -> Counter[int]:
    return sum(map(Placement.required_bytes, placements), Counter[int]())


def remaining_budgets(
    budgets: Sequence[DeviceBudget], capacities: dict[int, int], taken: Counter[int]
) -> list[DeviceBudget]:
    return [
        DeviceBudget(own.device, min(own.bytes, capacities[own.device.index] - taken[own.device.index]))
        for own in budgets
    ]


def _fits_beside(request: PlanRequest, reservation: Reservation) -> bool:
    return not isinstance(place_minimal(derive_demands(request, reservation)), PlacementFailure)


def _reserve(request: PlanRequest, taken_bytes: Mapping[int, int]) -> Reservation:
    """Each encoder keeps its device if possible, or takes the one with the most memory beside `taken_bytes`.

    Running encoders go first, then those with few allowed devices, then large ones.
    """
    current = request.current_encoders
    budgets = {spec.key: encoder_budgets(spec.settings, request.devices) for spec in request.encoders}
    order = sorted(
        request.encoders, key=lambda own: (own.key not in current, len(budgets[own.key]), -own.weights_bytes)
    )
    reserved: Counter[int] = Counter()
    plans, new_devices, shortages = {}, set(), []
    for spec in order:
        running = current.get(spec.key)
        capacities = {
            own.device.index: usable_bytes(own.device, spec.settings.autosplit_reserve)
            for own in budgets[spec.key]
        }
        choices = remaining_budgets(budgets[spec.key], capacities, reserved)
        kept = [
            own
            for own in choices
            if running and device_identity(own.device) == device_identity(running.device)
        ]
        if not choices:
            shortages.append(EncoderShortage(spec, None))
            continue
        fitting = [own for own in choices if encoder_bytes(spec, own.device) <= own.bytes]
        # A tie goes to the last device, since language models begin with the first.
        budget = max(
            reversed(kept or fitting or choices),
            key=lambda own: own.bytes - taken_bytes.get(own.device.index, 0),
        )
        plan = EncoderPlan(spec, budget.device, encoder_bytes(spec, budget.device))
        if not (kept and running and plan.planned_bytes <= running.planned_bytes):
            if plan.device.index != HOST_INDEX and plan.planned_bytes > budget.bytes:
                shortages.append(EncoderShortage(spec, budget))
                continue
            new_devices.add(plan.device.index)
        plans[spec.key] = plan
        reserved[plan.device.index] += plan.planned_bytes
    in_order = tuple(plans[spec.key] for spec in request.encoders if spec.key in plans)
    return Reservation(in_order, frozenset(new_devices), tuple(shortages))


def _place_in_any_order(demands: Sequence[Demand]) -> list[Placement] | PlacementFailure:
    """Models with few allowed devices go first, then large ones. One that fails is retried at the front."""
    priorities = [(len(demand.budgets), -demand.weights_bytes) for demand in demands]
    order = sorted(range(len(demands)), key=priorities.__getitem__)
    outcome = _place_in_order(demands, order)
    if isinstance(outcome, PlacementFailure) and outcome.model_index != order[0]:
        first = outcome.model_index
        retry = _place_in_order(demands, sorted(order, key=lambda index: index != first))
        # A model that fails even at the front fails on its own, which is the clearer thing to report.
        if not isinstance(retry, PlacementFailure) or retry.model_index == first:
            outcome = retry
    # It is the new model that does not fit, rather than a running one that it would push out.
    if isinstance(outcome, PlacementFailure) and outcome.demand.is_running and not outcome.demand.current:
        return _place_in_order(demands, sorted(order, key=lambda index: not demands[index].is_running))
    return outcome


def _place_in_order(demands: Sequence[Demand], order: Sequence[int]) -> list[Placement] | PlacementFailure:
    capacities = capacity_bytes(demands)
    placed = {
        index: Placement(demand, tuple(estimate_current(demand, own) for own in demand.current.replicas))
        for index, demand in enumerate(demands)
        if demand.current
    }
    taken = required_bytes(list(placed.values()))
    for index, placement in placed.items():
        required, changed = placement.required_bytes(), _devices_to_recheck(placement)
        budgets = remaining_budgets(placement.demand.budgets, capacities, taken - required)
        if any(required[own.device.index] > own.bytes for own in budgets if own.device.index in changed):
            return PlacementFailure(index, placement.demand, budgets)
    for index in order:
        if index in placed:
            continue
        demand = demands[index]
        space = search_space(demand.settings).minimal()
        budgets = remaining_budgets(demand.budgets, capacities, taken)
        if (replicas := Search(demand, budgets, space).best()) is None:
            return PlacementFailure(index, demand, budgets)
        if taken.keys() & devices_of(replicas):
            # Models on one card time-share it, so the same number of unused cards is better, even if smaller.
            unused = [budget for budget in budgets if budget.device.index not in taken]
            exclusive = Search(demand, unused, space).best()
            if exclusive and len(devices_of(exclusive)) == len(devices_of(replicas)):
                replicas = exclusive
        placed[index] = Placement(demand, replicas)
        taken += placed[index].required_bytes()
    return [placed[index] for index in range(len(demands))]


def _devices_to_recheck(placement: Placement) -> set[int]:
    """A running model is known to fit, except where it grows or where an encoder arrives."""
    demand = placement.demand
    assert demand.current
    running = (shard for replica in demand.current.replicas for shard in replica.shards)
    return {
        old.device.index
        for old, new in zip(running, placement.estimates, strict=True)
        if new.weights_bytes + new.overhead_bytes > old.weights_bytes + old.overhead_bytes
        or old.device.index in demand.reservation.new_devices
    }
