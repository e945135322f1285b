"""Spreads minimal placements over the devices that they leave unused: first for context, then for speed.

Placements expand only once every model has one, so that one model's second replica never displaces another's
first. A model keeps a current placement, and one that offloads.
"""

from bisect import bisect_left
from collections.abc import Sequence, Set
from itertools import combinations
from math import inf

from loaders.planner.budget import DeviceBudget
from loaders.planner.placement import Placement, capacity_bytes, remaining_budgets, required_bytes
from loaders.planner.request import CONTEXT_STEP_TOKENS, LONG_CONTEXT_TOKENS, Demand
from loaders.planner.search import Search, search_space
from loaders.planner.sharding import reestimate

# A model moves to a card that would otherwise be idle if it keeps this context there, or all of its own.
_MIN_CONTEXT_ON_IDLE_CARD = LONG_CONTEXT_TOKENS // 2


def expand(minimal: Sequence[Placement]) -> list[Placement]:
    """An explicit strategy may use every allowed device. Models on `auto` divide up the unused devices."""
    placements = list(minimal)
    movable = {
        index: demand
        for index, (demand, _) in enumerate(minimal)
        if not (demand.current or demand.offload_bounds)
    }
    automatic = [index for index, demand in movable.items() if demand.settings.gpu_strategy == "auto"]
    for index, demand in movable.items():
        space = search_space(demand.settings)
        stays_minimal = space.goal == "fewest_devices" and space.num_replicas
        if index not in automatic and not stays_minimal:
            placements[index] = _place_again(placements, index, _allowed_devices(demand))
    for index, devices in _assign_unused_devices(placements, automatic).items():
        placements[index] = _place_again(placements, index, devices)
    if len(automatic) < 2:
        return placements
    for small, large in combinations(sorted(automatic, key=lambda own: movable[own].weights_bytes), 2):
        placements = _trade_for_idle_device(placements, small, large)
    # Devices that one model could not use are offered to each of the others.
    for index in automatic:
        if unused := _unused_devices(placements):
            placements[index] = _place_again(placements, index, placements[index].device_indices | unused)
    return placements


def _place_again(placements: Sequence[Placement], index: int, devices: Set[int]) -> Placement:
    """`auto` considers only the placements that hold the longest context, so it gives up replicas for that.

    The result keeps its short context, since models that share a device lengthen theirs together, later.
    """
    demand, budgets = placements[index].demand, _budgets_on(placements, index, devices)
    has_choice = demand.settings.gpu_strategy == "auto" and len(budgets) > 1
    longest = demand.with_context(_longest_context(demand, budgets)) if has_choice else demand
    space = search_space(demand.settings)._replace(max_replicas=_replicas_for_host(placements, index))
    if (replicas := Search(longest, budgets, space).best()) is None:
        return placements[index]
    return Placement(demand, tuple(reestimate(demand, candidate) for candidate in replicas))


def _replicas_for_host(placements: Sequence[Placement], index: int) -> int | None:
    """Each replica has its own copy of the tables that are always in host memory."""
    demand, replicas = placements[index]
    table_bytes = demand.footprint.host_table_bytes(demand.spec.full_shard)
    if not table_bytes or demand.host_budget_bytes == inf:
        return None
    spare_bytes = demand.host_budget_bytes - sum(map(Placement.required_host_bytes, placements))
    return len(replicas) + max(0, int(spare_bytes // table_bytes))


def _longest_context(demand: Demand, budgets: Sequence[DeviceBudget]) -> int:
    """The longest context up to LONG_CONTEXT_TOKENS that any placement holds, and at least the demand's."""
    space = search_space(demand.settings).minimal()

    def is_too_long(tokens: int) -> bool:
        return not Search(demand.with_context(tokens), budgets, space).finds_any()

    wanted = demand.with_context(LONG_CONTEXT_TOKENS).context_tokens
    if wanted == demand.context_tokens or not is_too_long(wanted):
        return wanted
    choices = range(demand.context_tokens, wanted, CONTEXT_STEP_TOKENS)
    return choices[bisect_left(choices, True, lo=1, key=is_too_long) - 1]


def _assign_unused_devices(placements: Sequence[Placement], among: Sequence[int]) -> dict[int, set[int]]:
    """Each unused device goes to the model with the shortest context, among those that it could lengthen.

    Failing that, it goes to the model with the fewest devices so far. A tie goes to the largest model.
    """
    unused = _unused_devices(placements)
    assigned = {index: placements[index].device_indices for index in among}
    if len(among) < 2 or not unused:
        return {index: devices | unused for index, devices in assigned.items()}

    def context(index: int, devices: Set[int]) -> int:
        return _longest_context(placements[index].demand, _budgets_on(placements, index, devices))

    contexts = {index: context(index, assigned[index]) for index in among}
    reachable = {index: context(index, assigned[index] | unused) for index in among}

    def priority(index: int) -> tuple[int, int, int]:
        shortness = contexts[index] if contexts[index] < reachable[index] else LONG_CONTEXT_TOKENS
        return shortness, len(assigned[index]), -placements[index].demand.weights_bytes

    capacities = capacity_bytes([placement.demand for placement in placements])
    for device in sorted(unused, key=lambda own: (-capacities[own], own)):
        if eligible := [index for index in among if device in _allowed_devices(placements[index].demand)]:
            assigned[index := min(eligible, key=priority)].add(device)
            if contexts[index] < reachable[index]:
                contexts[index] = context(index, assigned[index])
    return assigned


def _trade_for_idle_device(placements: list[Placement], small: int, large: int) -> list[Placement]:
    """Moves the smaller model to a device that the larger could not use, if that can use the one it frees."""
    demand, freed = placements[small].demand, placements[small].device_indices
    if len(freed) > 1 or any(
        placements[own].demand.settings.optimize_for == "latency" for own in (small, large)
    ):
        return placements
    runs_triton = placements[small].estimates[0].budget.device.runs_triton
    needed = demand.with_context(_MIN_CONTEXT_ON_IDLE_CARD)
    for budget in _budgets_on(placements, small, _unused_devices(placements)):
        replicas = Search(needed, [budget], search_space(demand.settings)).best()
        if replicas is None or (runs_triton and not budget.device.runs_triton):
            continue
        traded = list(placements)
        traded[small] = Placement(demand, tuple(reestimate(demand, candidate) for candidate in replicas))
        traded[large] = _place_again(traded, large, placements[large].device_indices | freed)
        if traded[large].device_indices > placements[large].device_indices:
            return traded
    return placements


def _budgets_on(placements: Sequence[Placement], index: int, devices: Set[int]) -> list[DeviceBudget]:
    """What the other models leave this one of those among `devices` that it may use."""
    capacities = capacity_bytes([placement.demand for placement in placements])
    taken = required_bytes([*placements[:index], *placements[index + 1 :]])
    budgets = remaining_budgets(placements[index].demand.budgets, capacities, taken)
    return [budget for budget in budgets if budget.device.index in devices]


def _allowed_devices(demand: Demand) -> set[int]:
    return {budget.device.index for budget in demand.budgets}


def _unused_devices(placements: Sequence[Placement]) -> set[int]:
    allowed = {index for placement in placements for index in _allowed_devices(placement.demand)}
    return allowed.difference(*(placement.device_indices for placement in placements))
