"""The planner's input."""

from collections.abc import Mapping, Sequence

import msgspec

from loaders.devices.device import Device
from loaders.embedding_model import EmbeddingModel
from loaders.model.resolved import ResolvedModel
from loaders.planning.plan import EmbeddingPlan, ModelPlan
from loaders.settings import LinkRoute


class PlanRequest(msgspec.Struct, frozen=True):
    models: Sequence[ResolvedModel]
    devices: Sequence[Device]
    embedding: EmbeddingModel | None = None
    link_route: LinkRoute = "auto"
    # The running models that keep their placement, by id. Only their caches and LoRA adapters may change.
    current: Mapping[str, ModelPlan] = {}
    current_embedding: EmbeddingPlan | None = None
