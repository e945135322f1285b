"""The planner's entry points. Each raises DeviceError if `gpus` names a device that the request lacks."""

from collections.abc import Sequence

from msgspec.structs import replace

from loaders.devices.device import Device
from loaders.planner.budget import Reservation, host_budget_bytes
from loaders.planner.cache_sizing import size_caches
from loaders.planner.explain.host import describe_host_cache, unused_key_warnings
from loaders.planner.explain.notes import dropped_feature_warnings, model_notes
from loaders.planner.explain.reasons import explain_placement, name_strategy
from loaders.planner.explain.remedies import describe_longer_context, describe_remedy, find_remedies
from loaders.planner.explain.shortage import describe_encoder_shortage, describe_shortage
from loaders.planner.host_cache import add_host_caches
from loaders.planner.placement import Placement, can_place, capacity_bytes
from loaders.planner.plan import DevicePlan, HostPlan, ModelPlan, Plan, ReplicaPlan
from loaders.planner.request import AnyModel, Demand, PlanRequest, choose_dtype
from loaders.planner.solve import Solution, move_back, solve


def make_plan(request: PlanRequest) -> Plan:
    """Models keep their order. One that does not fit is missing from `models` and named in `problems`."""
    earlier, running = move_back(request), request.current
    if _adds_nothing(request):
        request = replace(request, current=earlier)
    solution = solve(request)
    reservation, demands, placements, failures = solution

    def gets_room_back(placement: Placement) -> bool:
        old = running.get(placement.demand.model.id)
        has_moved = old is not placement.demand.current
        return old is not None and (has_moved or not old.neighbours <= _neighbours(placement, solution))

    anew = {placement.demand.model.id for placement in placements if gets_room_back(placement)}
    models = tuple(
        _model_plan(placement, replicas, request, solution, earlier.get(placement.demand.model.id))
        for placement, replicas in zip(placements, size_caches(placements, anew), strict=True)
    )
    models = _with_host_caches(models, [placement.demand for placement in placements])

    problems = [describe_encoder_shortage(shortage, request.devices) for shortage in reservation.shortages]
    problems += [describe_shortage(failures[index], request) for index in sorted(failures)]
    if problems:
        problems += map(describe_remedy, find_remedies(request, failures.keys()))

    # The autosplit_reserve of a model that was left out does not bind the others.
    capacities = capacity_bytes(demands) | capacity_bytes([placement.demand for placement in placements])
    devices = tuple(
        _device_plan(device, capacities.get(device.index, 0), demands, models, reservation)
        for device in request.devices
    )
    host = HostPlan(request.host, host_budget_bytes(request.host, request.devices))
    return Plan(devices, models, tuple(problems), reservation.plans, host)


def fits(request: PlanRequest) -> bool:
    """Equals `make_plan(request).fits`, but skips the search for remedies."""
    return can_place(request)


def plan_turns(request: PlanRequest) -> list[Plan]:
    """Returns one plan if all models fit at once, or else one for each on-demand model in its turn."""
    models: list[AnyModel] = [*request.models, *request.encoders]
    resident = [model for model in models if model.settings.load == "startup"]
    on_demand = [model for model in models if model.settings.load == "on_demand"]
    if len(on_demand) < 2 or fits(request) or not fits(request.with_models(resident)):
        return [make_plan(request)]
    return [make_plan(request.with_models([*resident, model])) for model in on_demand]


def _with_host_caches(models: Sequence[ModelPlan], demands: Sequence[Demand]) -> tuple[ModelPlan, ...]:
    def explained(model: ModelPlan, demand: Demand) -> ModelPlan:
        warnings = (*unused_key_warnings(model, demand), *dropped_feature_warnings(demand))
        return replace(model, notes=(*model.notes, *describe_host_cache(model), *warnings), warnings=warnings)

    return tuple(map(explained, add_host_caches(models, demands), demands))


def _adds_nothing(request: PlanRequest) -> bool:
    encoders_run = all(spec.key in request.current_encoders for spec in request.encoders)
    return encoders_run and all(model.id in request.current for model in request.models)


def _neighbours(placement: Placement, solution: Solution) -> frozenset[str]:
    devices = placement.device_indices
    others = (other for other in solution.placements if other is not placement)
    keys = [other.demand.model.id for other in others if other.device_indices & devices]
    keys += [plan.spec.key for plan in solution.reservation.plans if plan.device.index in devices]
    return frozenset(keys)


def _model_plan(
    placement: Placement,
    replicas: tuple[ReplicaPlan, ...],
    request: PlanRequest,
    solution: Solution,
    earlier: ModelPlan | None,
) -> ModelPlan:
    demand = placement.demand
    used = [shard.device for replica in replicas for shard in replica.shards]
    others = {
        index for other in solution.placements if other is not placement for index in other.device_indices
    }
    limits = demand.limits
    if not demand.current and all(replica.cache_tokens <= limits.window_tokens for replica in replicas):
        limits = replace(limits, window_tokens=0)  # A pool as large as the KV cache would save nothing.
    longer_context = describe_longer_context(request, solution, demand)
    return ModelPlan(
        id=demand.model.id,
        spec=demand.spec,
        # An old card that stays idle must not force float16 on the others. Both dtypes take the same memory.
        dtype=choose_dtype(demand.settings, demand.spec, used),
        limits=limits,
        strategy=name_strategy(placement),
        reason=explain_placement(placement, others),
        replicas=replicas,
        notes=tuple(model_notes(placement, request.devices, longer_context)),
        neighbours=_neighbours(placement, solution),
        leaves_room=demand.leaves_room,
        moved_from=demand.current.moved_from if demand.current else earlier,
    )


def _device_plan(
    device: Device,
    capacity: int,
    demands: Sequence[Demand],
    models: Sequence[ModelPlan],
    reservation: Reservation,
) -> DevicePlan:
    """The budget is the most that all models together may take of the device, so 0 if none may use it."""
    allowed = sum(budget.bytes for demand in demands for budget in demand.budgets if budget.device == device)
    shards = [shard for model in models for replica in model.replicas for shard in replica.shards]
    planned = sum(shard.planned_bytes for shard in shards if shard.device.index == device.index)
    reserved = reservation.bytes_on(device)
    return DevicePlan(device, min(capacity, allowed) + reserved, planned + reserved)
