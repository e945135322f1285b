"""Runs the planner's steps, from a request to each model's placement and limits.

A running model never loses context. One that has to move for another model keeps its max_seq_len, and moves
back once there is room again. A model that loads now leaves room for those that will load on demand.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from loaders.planner.budget import Reservation
from loaders.planner.cache_sizing import extend_limits
from loaders.planner.expansion import expand
from loaders.planner.placement import (
    Placement,
    PlacementFailure,
    capacity_bytes,
    place_minimal,
    required_bytes,
    reserve_encoders,
)
from loaders.planner.plan import ModelPlan, device_identity
from loaders.planner.request import AnyModel, Demand, PlanRequest, derive_demands


class Solution(NamedTuple):
    reservation: Reservation
    demands: list[Demand]  # of every model in the request
    placements: list[Placement]  # of those that fit
    failures: dict[int, PlacementFailure]  # of the others, by their index in the request

    @property
    def fits(self) -> bool:
        return not self.failures and not self.reservation.shortages

    @property
    def contexts(self) -> dict[str, int]:
        """The max_seq_len of each model that fits, by id."""
        return {demand.model.id: demand.context_tokens for demand, _ in self.placements}

    def placement_of(self, name: str) -> Placement:
        return next(placement for placement in self.placements if placement.demand.model.id == name)


def solve(request: PlanRequest) -> Solution:
    request = replace(request, max_contexts=_contexts_beside_deferred(request))
    reservation = reserve_encoders(request)
    demands = derive_demands(request, reservation)
    minimal, failures = _admit(demands)
    return Solution(reservation, demands, extend_limits(expand(minimal)), failures)


def move_back(request: PlanRequest) -> dict[str, ModelPlan]:
    """Returns the plan of each running model, with every move undone that the running models can do without.

    Models may have traded places, so they all go back together, one move at a time.
    """
    running = {**request.current, **request.movable}
    models = [model for model in request.models if model.id in running]
    encoders = [spec for spec in request.encoders if spec.key in request.current_encoders]
    plans = {model.id: running[model.id] for model in models}
    while any(plan.moved_from for plan in plans.values()):
        earlier = {name: plan.moved_from or plan for name, plan in plans.items()}
        if not _has_room(replace(request, models=models, encoders=encoders, current=earlier, movable={})):
            break
        plans = earlier
    return plans


def _has_room(request: PlanRequest) -> bool:
    """Whether `current` fits as it is, which the planner otherwise takes for granted."""
    devices = set(map(device_identity, request.devices))
    shards = (shard for plan in request.current.values() for own in plan.replicas for shard in own.shards)
    if any(device_identity(shard.device) not in devices for shard in shards):
        return False
    demands = derive_demands(request, reserve_encoders(request))
    if isinstance(placements := place_minimal(demands), PlacementFailure):
        return False
    host_bytes = sum(replica.host_bytes for plan in request.current.values() for replica in plan.replicas)
    if host_bytes and host_bytes > demands[0].host_budget_bytes:
        return False
    capacities = capacity_bytes(demands)
    return all(taken <= capacities[device] for device, taken in required_bytes(placements).items())


def _contexts_beside_deferred(request: PlanRequest) -> Mapping[str, int]:
    """The shortest context that each new start-up model would get beside any one deferred model."""
    models: list[AnyModel] = [*request.models, *request.encoders]
    resident = [model for model in models if model.settings.load == "startup"]
    new = {model.id for model in request.models if model in resident} - request.current.keys()
    contexts: dict[str, int] = {}
    for deferred in request.deferred if new - request.movable.keys() else ():
        if (together := solve(replace(request.with_models([*resident, deferred]), deferred=()))).fits:
            for name in new:
                contexts[name] = min(together.contexts[name], contexts.get(name, together.contexts[name]))
    return contexts


def _admit(demands: Sequence[Demand]) -> tuple[list[Placement], dict[int, PlacementFailure]]:
    """Leaves out one model after another until the rest can be placed."""
    admitted = list(range(len(demands)))
    failures = {}
    while isinstance(outcome := place_minimal([demands[index] for index in admitted]), PlacementFailure):
        failures[admitted.pop(outcome.model_index)] = outcome
    return outcome, failures
