"""The planner's input."""

from collections.abc import Mapping, Sequence

import msgspec

from loaders.devices.device import Device
from loaders.planner.plan import EmbeddingPlan, ModelPlan
from loaders.settings.hardware import LinkRoute
from loaders.sources.embedding import EmbeddingSpec
from loaders.sources.resolved import ResolvedModel


class PlanRequest(msgspec.Struct, frozen=True):
    models: Sequence[ResolvedModel]
    devices: Sequence[Device]
    embedding: EmbeddingSpec | None = None
    link_route: LinkRoute = "auto"
    # The running models that keep their placement, by id. Only their caches and LoRA adapters may change.
    current: Mapping[str, ModelPlan] = {}
    current_embedding: EmbeddingPlan | None = None
