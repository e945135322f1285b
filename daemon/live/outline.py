"""The older names of `resolve`, which the commands still use."""

from pathlib import Path
from typing import Literal, NamedTuple

from daemon.live.resolve import resolve_model
from loaders.model.architecture import Architecture
from loaders.model.resolved import ResolvedModel
from loaders.planning.planner import ModelToPlan
from loaders.settings import HardwareSettings, ModelSettings


class Outline(NamedTuple):
    settings: ModelSettings
    architecture: Architecture
    folder: Path
    draft_folder: Path | None
    warnings: tuple[str, ...]

    def to_plan(self, hardware: HardwareSettings) -> ModelToPlan:
        return ModelToPlan(self.settings, self.architecture, links_through_host=hardware.link_route == "host")


def as_outline(model: ResolvedModel) -> Outline:
    return Outline(model.settings, model.spec, model.folder, model.draft_folder, model.warnings)


def read_outline(settings: ModelSettings, download: Literal["everything", "config"]) -> Outline:
    return as_outline(resolve_model(settings, download))
