"""The planner's older interface, which the commands still use."""

from collections.abc import Sequence
from pathlib import Path

from loaders.devices.device import Device
from loaders.planner import planner
from loaders.planner.plan import Plan
from loaders.planner.request import PlanRequest
from loaders.sources.embedding import EmbeddingSpec
from loaders.sources.resolved import ResolvedModel


class ModelToPlan(ResolvedModel, frozen=True):
    folder: Path = Path()
    links_through_host: bool = False


def plan_turns(
    models: Sequence[ModelToPlan], devices: Sequence[Device], embedding: EmbeddingSpec | None = None
) -> list[Plan]:
    through_host = any(model.links_through_host for model in models)
    return planner.plan_turns(PlanRequest(models, devices, embedding, "host" if through_host else "auto"))
