"""Everything that it takes to start a model's workers: the resolved model, its files and its plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from anyio import to_thread

from loaders.checkpoint import Checkpoint
from loaders.models.lora import LoraAdapter
from loaders.planner.plan import EncoderPlan, ModelPlan
from loaders.settings.hardware import HardwareSettings
from loaders.sources.encoder import EncoderSpec
from loaders.sources.fingerprint import Fingerprint
from loaders.sources.resolved import ResolvedModel
from loaders.tokenization.model_text import ModelText
from loaders.tokenization.tokenizer_config import TokenizerConfig


class ModelFiles(NamedTuple):
    """What was read from a language model's folders. All of it comes from one version of the files."""

    fingerprints: tuple[Fingerprint, ...]  # the model's, then the draft model's
    checkpoint: Checkpoint
    text: ModelText
    tokenizer_config: TokenizerConfig  # without its chat template, which a running model can take up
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
class EncoderLaunchSpec:
    """An encoder's worker reads the folder itself, so only its fingerprint is taken here."""

    model: EncoderSpec
    fingerprints: tuple[Fingerprint, ...]
    plan: EncoderPlan
    hardware: HardwareSettings
    adapters: tuple[LoraAdapter, ...] = ()


AnyLaunchSpec = LaunchSpec | EncoderLaunchSpec


async def find_changed_files(launch_spec: AnyLaunchSpec) -> str | None:
    """Returns why no worker may start from this launch spec, if so: it would be another version."""
    for fingerprint in launch_spec.fingerprints:
        if not await to_thread.run_sync(fingerprint.is_current, abandon_on_cancel=True):
            return f"the files in {fingerprint.folder} changed. Load the model again, or reload the config"
    return None
