"""The planner: a pure function from model shapes, settings and free memory to a plan.

embedding   a seat for the embedding model, before all else
demand      settings as numbers, with each device's budget
placement   a foothold for every model, then room to spread; both through
search      one model's best layout, by `sharding` and `cost`
caches      what is left, to contexts and caches
reason, notes, shortage, remedies   the plan in words
"""

from collections.abc import Mapping, Sequence

from loaders.devices.device import Device
from loaders.planner.budget import budget_notes
from loaders.planner.cache_sizing import lengthen_contexts, size_caches
from loaders.planner.demand import Demand, ModelToPlan, choose_dtype, demand_of
from loaders.planner.embedding import Embedding, EmbeddingToPlan, Seat
from loaders.planner.explain.notes import model_notes
from loaders.planner.explain.phrases import format_list
from loaders.planner.explain.reasons import give_reason, name_strategy
from loaders.planner.explain.remedies import Remedy, find_remedies
from loaders.planner.explain.shortage import describe_shortage
from loaders.planner.placement import (
    Misfit,
    Placement,
    capacity_bytes,
    choose_seat,
    find_footholds,
    spread_out,
)
from loaders.planner.plan import DevicePlan, EmbeddingPlan, ModelPlan, Plan, ReplicaPlan
from loaders.planner.search import devices_of

__all__ = ["ModelToPlan", "fit_together", "make_plan"]


def make_plan(
    models: Sequence[ModelToPlan],
    devices: Sequence[Device],
    embedding: Embedding | None = None,
    standing_embedding: EmbeddingPlan | None = None,
) -> Plan:
    """Models keep their order. One that does not fit is missing from `models`, and named in `problems`.

    `standing_embedding` is how the embedding model runs now, if it is to stay on that device.
    Raises DeviceError if a model's `gpus` names a device that is not among `devices`.
    """
    to_seat = _to_seat(embedding, standing_embedding)
    seat = choose_seat(to_seat, models, devices)
    demands = [demand_of(model, devices, seat) for model in models]
    footholds, misfits = _admit(demands)
    placements = lengthen_contexts(spread_out(footholds))
    model_plans = tuple(
        _model_plan(placement, replicas, placements, devices)
        for placement, replicas in zip(placements, size_caches(placements), strict=True)
    )

    problems = [seat.problem] if seat.problem else []
    problems += [describe_shortage(misfits[position], devices) for position in sorted(misfits)]
    if problems:
        remedies = find_remedies(models, devices, misfits.keys(), to_seat)
        problems += [f"It fits if you {format_list(remedy.steps)}." for remedy in remedies]

    # The reserve of a model that was left out binds nobody.
    capacities = capacity_bytes(demands) | capacity_bytes([placement.demand for placement in placements])
    device_plans = tuple(_device_plan(device, capacities, demands, model_plans, seat) for device in devices)
    return Plan(device_plans, model_plans, tuple(problems), seat.plan)


def fit_together(
    models: Sequence[ModelToPlan],
    devices: Sequence[Device],
    embedding: Embedding | None = None,
    standing_embedding: EmbeddingPlan | None = None,
) -> bool:
    """As `make_plan(...).fits`, without the search for remedies."""
    return Remedy(tuple(models), tuple(devices), embedding=_to_seat(embedding, standing_embedding)).fits()


def plan_turns(
    models: Sequence[ModelToPlan], devices: Sequence[Device], embedding: Embedding | None = None
) -> list[Plan]:
    """One plan if all fit at once. Else one for each on-demand model, beside those that load at start-up."""
    resident = [model for model in models if model.settings.load == "startup"]
    if (
        len(models) - len(resident) < 2
        or fit_together(models, devices, embedding)
        or not fit_together(resident, devices, embedding)
    ):
        return [make_plan(models, devices, embedding)]
    return [
        make_plan([*resident, model], devices, embedding)
        for model in models
        if model.settings.load == "on_demand"
    ]


def _to_seat(embedding: Embedding | None, standing: EmbeddingPlan | None) -> EmbeddingToPlan | None:
    return EmbeddingToPlan(embedding, embedding.settings.embeddings_device, standing) if embedding else None


def _admit(demands: Sequence[Demand]) -> tuple[list[Placement], dict[int, Misfit]]:
    """Leaves out one model after another until the rest have footholds."""
    admitted = list(range(len(demands)))
    misfits = {}
    while isinstance(outcome := find_footholds([demands[position] for position in admitted]), Misfit):
        misfits[admitted.pop(outcome.position)] = outcome
    return outcome, misfits


def _model_plan(
    placement: Placement,
    replicas: tuple[ReplicaPlan, ...],
    placements: Sequence[Placement],
    devices: Sequence[Device],
) -> ModelPlan:
    demand = placement.demand
    used = [shard.device for replica in replicas for shard in replica.shards]
    others = [other for other in placements if other is not placement]
    return ModelPlan(
        id=demand.settings.served_id,
        spec=demand.spec,
        # An old card that stays idle must not cost the others their bfloat16. The size is the same.
        dtype=choose_dtype(demand.settings, demand.spec, used),
        limits=demand.limits,
        strategy=name_strategy(placement),
        reason=give_reason(placement, {index for other in others for index in devices_of(other.layout)}),
        replicas=replicas,
        notes=(*model_notes(placement), *budget_notes(demand.settings, devices)),
    )


def _device_plan(
    device: Device,
    capacities: Mapping[int, int],
    demands: Sequence[Demand],
    models: Sequence[ModelPlan],
    seat: Seat,
) -> DevicePlan:
    """Its budget is the most that all models together may take of it: 0 if none may use it."""
    budgets = [room.bytes for demand in demands for room in demand.rooms if room.device == device]
    shards = [shard for model in models for replica in model.replicas for shard in replica.shards]
    return DevicePlan(
        device,
        budget_bytes=min(capacities.get(device.index, 0), sum(budgets)) + seat.bytes_on(device),
        planned_bytes=sum(shard.planned_bytes for shard in shards if shard.device.index == device.index)
        + seat.bytes_on(device),
    )
