"""As much of a model's folder as it takes to plan."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from daemon.config.model_file import apply_model_file
from loaders.checkpoint.adapter_folder import read_adapters
from loaders.fingerprint import Fingerprint, take_fingerprint
from loaders.hub import locate_draft, locate_model
from loaders.model.architecture import Architecture
from loaders.model.config_file import read_architecture
from loaders.planning.planner import ModelToPlan
from loaders.settings import HardwareSettings, ModelSettings


@dataclass(frozen=True)
class Outline:
    settings: ModelSettings  # with the folder's own tabby_config.yml applied
    folder: Path
    architecture: Architecture  # with its adapters and its draft
    warnings: tuple[str, ...]
    draft_folder: Path | None
    fingerprints: tuple[Fingerprint, ...]  # the model's, then the draft's

    def to_plan(self, hardware: HardwareSettings) -> ModelToPlan:
        return ModelToPlan(self.settings, self.architecture, links_through_host=hardware.link_route == "host")


def read_outline(settings: ModelSettings, download: Literal["everything", "config"]) -> Outline:
    fingerprints = [take_fingerprint(locate_model(settings, download=download))]
    folder = fingerprints[0].folder
    settings, warnings = apply_model_file(settings, folder)
    architecture = read_architecture(folder)
    adapters = read_adapters(settings.lora, architecture)
    drafting = settings.draft_model
    draft_folder = None
    if drafting.uses_model:
        fingerprints.append(take_fingerprint(locate_draft(drafting, download=download)))
        draft_folder = fingerprints[1].folder
    draft = read_architecture(draft_folder) if draft_folder else None
    architecture = replace(architecture, adapters=adapters, draft=draft)
    return Outline(settings, folder, architecture, warnings, draft_folder, tuple(fingerprints))
