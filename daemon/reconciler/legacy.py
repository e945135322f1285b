"""The older names of `resolve`, which the commands still use."""

from pathlib import Path
from typing import Literal, NamedTuple

from daemon.config.load import LoadedConfig
from daemon.reconciler.desired_state import DesiredState
from daemon.reconciler.resolve import read_model_files, resolve_config, resolve_model
from loaders.checkpoint import Checkpoint
from loaders.models.spec import ModelSpec
from loaders.planner.legacy import ModelToPlan
from loaders.settings.hardware import HardwareSettings
from loaders.settings.model import ModelSettings
from loaders.sources.embedding import EmbeddingSpec
from loaders.sources.resolved import ResolvedModel


class Outline(NamedTuple):
    settings: ModelSettings
    spec: ModelSpec
    folder: Path
    draft_folder: Path | None
    warnings: tuple[str, ...]

    def to_plan(self, hardware: HardwareSettings) -> ModelToPlan:
        return ModelToPlan(self.settings, self.spec, links_through_host=hardware.link_route == "host")


def as_outline(model: ResolvedModel) -> Outline:
    return Outline(model.settings, model.spec, model.folder, model.draft_folder, model.warnings)


def read_outline(settings: ModelSettings, download: Literal["everything", "config"]) -> Outline:
    return as_outline(resolve_model(settings, download))


class _Files(NamedTuple):
    outline: Outline
    draft_checkpoint: Checkpoint | None


def read_files(desired: DesiredState, model_id: str, earlier: None) -> _Files:
    model = resolve_model(desired.models[model_id], "everything")
    return _Files(as_outline(model), read_model_files(model, desired).draft_checkpoint)


def outline_config(loaded: LoadedConfig) -> tuple[list[Outline], EmbeddingSpec | None, tuple[str, ...]]:
    models, embedding, warnings = resolve_config(loaded)
    return [as_outline(model) for model in models], embedding, warnings
