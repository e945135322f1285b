"""The planner's entry points."""

from loaders.planner.demand import ModelToPlan
from loaders.planner.legacy import fit_together
from loaders.planner.legacy import make_plan as plan_models
from loaders.planner.legacy import plan_turns as plan_model_turns
from loaders.planner.plan import Plan
from loaders.planner.request import PlanRequest


def make_plan(request: PlanRequest) -> Plan:
    return plan_models(_models(request), request.devices, request.embedding, request.current_embedding)


def fits(request: PlanRequest) -> bool:
    return fit_together(_models(request), request.devices, request.embedding, request.current_embedding)


def plan_turns(request: PlanRequest) -> list[Plan]:
    return plan_model_turns(_models(request), request.devices, request.embedding)


def _models(request: PlanRequest) -> list[ModelToPlan]:
    through_host = request.link_route == "host"
    return [
        ModelToPlan(model.settings, model.spec, 1, through_host, request.current.get(model.id))
        for model in request.models
    ]
