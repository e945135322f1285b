"""Everything that it takes to start a model's workers: the resolved model, its files and its plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from loaders.checkpoint import Checkpoint
from loaders.models.lora import LoraAdapter
from loaders.planner.plan import EmbeddingPlan, ModelPlan
from loaders.settings.hardware import HardwareSettings
from loaders.sources.embedding import EmbeddingSpec
from loaders.sources.fingerprint import Fingerprint
from loaders.sources.resolved import ResolvedModel
from loaders.tokenization.model_text import ModelText


class ModelFiles(NamedTuple):
    """What was read from a language model's folders. All of it comes from one version of the files."""

    fingerprints: tuple[Fingerprint, ...]  # the model's, then the draft model's
    checkpoint: Checkpoint
    text: ModelText
    draft_checkpoint: Checkpoint | None = None


@dataclass(frozen=True)
class LaunchSpec:
    model: ResolvedModel
    files: ModelFiles
    plan: ModelPlan
    hardware: HardwareSettings
    spare_bytes: Mapping[int, int]  # by device: each worker's part of the budget that the plan leaves unused

    @property
    def fingerprints(self) -> tuple[Fingerprint, ...]:
        return self.files.fingerprints

    @property
    def adapters(self) -> tuple[LoraAdapter, ...]:
        return self.plan.spec.loras


@dataclass(frozen=True)
class EmbeddingLaunchSpec:
    """An embedding model's worker reads the folder itself, so only its fingerprint is taken here."""

    model: EmbeddingSpec
    fingerprints: tuple[Fingerprint, ...]
    plan: EmbeddingPlan
    hardware: HardwareSettings
    adapters: tuple[LoraAdapter, ...] = ()


AnyLaunchSpec = LaunchSpec | EmbeddingLaunchSpec
