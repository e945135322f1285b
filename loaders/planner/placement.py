"""Places several models on one machine.

The encoders' memory is reserved first. Then each language model gets a minimal placement, the
smallest that its settings allow. A model with a current placement keeps it. A model that offloads weights to
host memory takes what the others leave of its devices.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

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
from loaders.planner.request import (
    CONTEXT_STEP_TOKENS,
    LONG_CONTEXT_TOKENS,
    Demand,
    PlanRequest,
    derive_demands,
)
from loaders.planner.search import Replicas, Search, devices_of, first_search_space
from loaders.planner.sharding import Candidate, ShardEstimate, estimate_current, reestimate

# The share of the offloaded experts that the device caches. A larger one takes more layers to the host.
_CACHED_FRACTIONS = tuple(percent / 100 for percent in range(50, -1, -2))
_LOWER_IMAGE_TOKENS = (2048, 1024)  # The last is about a megapixel, in which a screenshot is still legible.


class Placement(NamedTuple):
    demand: Demand
    replicas: Replicas

    @property
    def estimates(self) -> list[ShardEstimate]:
        return [estimate for candidate in self.replicas for estimate in candidate.estimates]

    @property
    def device_indices(self) -> set[int]:
        return set(devices_of(self.replicas))

    @property
    def host_weights_bytes(self) -> int:
        return sum(estimate.host_weights_bytes for estimate in self.estimates)

    def required_bytes(self) -> Counter[int]:
        """The weights, the overhead and the smallest caches, by device index."""
        tokens = self.demand.required_cache_tokens
        return Counter({own.device_index: own.with_cache(tokens).planned_bytes for own in self.estimates})

    def required_host_bytes(self) -> int:
        """Includes a running model's host caches, and all that a model takes of the real CPU."""
        required = self.required_bytes()
        total = sum(required[own.device_index] for own in self.estimates if own.budget.device.is_host)
        if current := self.demand.current:
            return total + sum(replica.host_bytes for replica in current.replicas)
        return total + self.host_weights_bytes


class PlacementFailure(NamedTuple):
    model_index: int
    demand: Demand
    budgets: list[DeviceBudget]  # what the models before it had left
    host_bytes: int = 0  # what all models would take of the host, if it is the host that is short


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
    """This decides whether the models fit. They may do so by going without cpu_moe_offload_layers."""
    outcome = _place_first_that_fits(demands)
    has_fixed_layers = any(own.offload_bounds and not own.current for own in demands)
    if not (has_fixed_layers and isinstance(outcome, PlacementFailure)):
        return outcome
    resident = [own if own.current else own.with_offload(0, as_needed=False) for own in demands]
    retry = _place_first_that_fits(resident)
    return outcome if isinstance(retry, PlacementFailure) else retry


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


def _place_first_that_fits(demands: Sequence[Demand]) -> list[Placement] | PlacementFailure:
    for attempt in _attempts(list(demands)):
        if not isinstance(outcome := _place(attempt), PlacementFailure):
            return _restore_features(demands, attempt, outcome)
    return outcome


def _restore_features(
    demands: Sequence[Demand], attempt: list[Demand], outcome: list[Placement]
) -> list[Placement]:
    """An attempt reduces all models, so those that had room get their MTP heads and vision back.

    A head also comes back where it gave way to an image encoder that did not fit after all.
    """
    for index, demand in enumerate(demands):
        has_lost_vision = demand.spec.vision and not attempt[index].spec.vision
        for wanted in (demand, demand.without_vision()) if has_lost_vision else (demand,):
            if attempt[index].spec == wanted.spec:
                break
            restored = list(attempt)
            restored[index] = replace(wanted, offload_bounds=attempt[index].offload_bounds)
            if not isinstance(better := _place(restored), PlacementFailure):
                attempt, outcome = restored, better
                break
    return outcome


def _place(demands: Sequence[Demand]) -> list[Placement] | PlacementFailure:
    outcome = _place_in_any_order(demands)
    return outcome if isinstance(outcome, PlacementFailure) else _settle_offloads(outcome)


def _attempts(demands: list[Demand]) -> Iterator[list[Demand]]:
    """Lets one model after another offload, the largest first. Then MTP heads, limits and host caches go.

    A model with expert_offload stays resident only if that leaves it a long context. An image encoder goes
    only after the images and the batch have given way, where the settings leave their sizes open.
    """
    optional = [
        index
        for index, own in enumerate(demands)
        if own.may_offload and not (own.current or own.offload_bounds)
    ]
    optional.sort(key=lambda index: demands[index].weights_bytes)
    while True:
        yield [
            own.with_context(LONG_CONTEXT_TOKENS) if index in optional else own
            for index, own in enumerate(demands)
        ]
        if not optional:
            break
        largest = optional.pop()
        demands[largest] = demands[largest].with_offload(0, as_needed=True)
    reductions: tuple[Callable[[Demand], Demand], ...] = (
        Demand.without_mtp,
        *(partial(Demand.with_image_tokens, tokens=tokens) for tokens in _LOWER_IMAGE_TOKENS),
        Demand.with_min_pools_for_vision,
        Demand.without_vision,
        Demand.with_min_limits,
        Demand.without_host_cache,
    )
    for reduce in reductions:
        if (reduced := list(map(reduce, demands))) != demands:
            yield (demands := reduced)


def _settle_offloads(placements: list[Placement]) -> list[Placement] | PlacementFailure:
    """So far, the models offload all that they may. They now get their contexts, and then expert caches."""
    new = [index for index, (own, _) in enumerate(placements) if own.offload_bounds and not own.current]
    if not new:
        return _check_host_tables(placements)
    # A small model goes first, since it may not need all of its share of a device.
    new.sort(key=lambda index: placements[index].host_weights_bytes)
    host_budget = placements[0].demand.host_budget_bytes

    def settled(tokens: int, cached_fraction: float) -> list[Placement] | None:
        longer = list(placements)
        for index in new:
            demand = placements[index].demand.with_offload_limits(tokens)
            replicas = tuple(reestimate(demand, own) for own in placements[index].replicas)
            longer[index] = Placement(demand, replicas)
        return _fill_devices(longer, new, cached_fraction)

    def host_bytes(result: Sequence[Placement]) -> int:
        return sum(map(Placement.required_host_bytes, result))

    def fits(result: list[Placement] | None) -> bool:
        if result is None:
            return False
        offloads = any(result[index].host_weights_bytes for index in new)
        return not offloads or host_bytes(result) <= host_budget

    if not fits(least := settled(0, 0)):
        demand = placements[new[-1]].demand
        return PlacementFailure(new[-1], demand, list(demand.budgets), host_bytes(least or placements))
    contexts = range(0, LONG_CONTEXT_TOKENS + 1, CONTEXT_STEP_TOKENS)
    tokens = contexts[bisect_left(contexts, True, lo=1, key=lambda own: not fits(settled(own, 0))) - 1]
    results = (settled(tokens, fraction) for fraction in _CACHED_FRACTIONS)
    return next(result for result in results if result and fits(result))


def _check_host_tables(placements: list[Placement]) -> list[Placement] | PlacementFailure:
    """A model that offloads nothing may still have tables that are always in host memory."""
    new = [index for index, own in enumerate(placements) if not own.demand.current and own.host_weights_bytes]
    host_bytes = sum(map(Placement.required_host_bytes, placements)) if new else 0
    if new and host_bytes > (demand := placements[new[-1]].demand).host_budget_bytes:
        return PlacementFailure(new[-1], demand, list(demand.budgets), host_bytes)
    return placements


def _fill_devices(
    placements: list[Placement], indices: Sequence[int], cached_fraction: float
) -> list[Placement] | None:
    """The models at `indices` divide what each device has left. Returns None if one has too little."""
    placements, capacities = list(placements), capacity_bytes([demand for demand, _ in placements])
    sharers = Counter(device for index in indices for device in placements[index].device_indices)
    for index in indices:
        demand, replicas = placements[index]
        taken, own_bytes = required_bytes(placements), placements[index].required_bytes()
        spare_bytes = {
            device: min(
                (capacities[device] - taken[device]) // sharers[device], budget.bytes - own_bytes[device]
            )
            for budget in demand.budgets
            if (device := budget.device.index) in own_bytes
        }
        if min(spare_bytes.values()) < 0:
            return None
        filled = []
        for candidate in replicas:
            estimates = [
                own.filled(demand, spare_bytes[own.device_index], cached_fraction)
                for own in candidate.estimates
            ]
            filled.append(Candidate.of(estimates, candidate.tp_size))
        placements[index] = Placement(demand, tuple(filled))
        sharers.subtract(spare_bytes.keys())
    return placements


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
        space = first_search_space(demand)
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
