"""The interface through which routes ask the daemon to load, unload or reload."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from backends.errors import RefusedChangeError
from loaders.planner.plan import Plan
from loaders.settings.model import EmbeddingSettings, LoraChoice, ModelSettings


class StalePreviewError(RefusedChangeError):
    """The models have changed since a load was previewed, so it might unload others than were named."""


@dataclass(frozen=True)
class LoadPreview:
    plan: Plan
    warnings: tuple[str, ...]
    revision: str  # The `DaemonControl.revision` that it was planned against.
    unloads: tuple[str, ...]  # The ids of the models that run or load now, and would be stopped.
    restarts: tuple[str, ...]  # The ids of those that would get new workers.


@dataclass(frozen=True)
class PendingLoad:
    """A load in progress. It continues whether or not anyone waits for it."""

    model_id: str
    warnings: tuple[str, ...]
    outcome: asyncio.Task[None]  # Done when the model serves, or raises a GpuloomError. Shield it to wait.
    # Returns the number of modules loaded, and the totals for "draft" and "model" (0 until loading starts).
    progress: Callable[[], tuple[int, dict[str, int]]]


@dataclass(frozen=True)
class ReloadResult:
    warnings: tuple[str, ...]
    restart_needed: tuple[str, ...]  # Config keys whose new value applies only after a restart.
    file_errors: Mapping[str, str]  # By name, why a keys file, preset or template was not applied in full.


@dataclass(frozen=True)
class ConfigStatus(ReloadResult):
    error: str | None = None  # Why the latest saved config was not applied.
    applying: bool = False


class DaemonControl(Protocol):
    """`fields` holds keys of the config's `model:` section, with JSON values, and includes `model_name`."""

    @property
    def folder(self) -> Path:
        """The config's folder, which holds `templates/` and `sampler_overrides/`."""

    @property
    def defaults(self) -> ModelSettings:
        """The `model:` section of the active config."""

    @property
    def embedding_defaults(self) -> EmbeddingSettings:
        """The `embeddings:` section of the active config."""

    @property
    def config_status(self) -> ConfigStatus: ...

    @property
    def revision(self) -> str:
        """An opaque value that is new whenever a change is accepted or rolled back, and in each run."""

    @property
    def failed_loads(self) -> Mapping[str, str]:
        """By id, why the latest admin or on-demand load of a model failed."""

    def dismiss_failed_load(self, model_id: str) -> None: ...

    async def load(
        self,
        fields: Mapping[str, Any],
        *,
        keep_others: bool,
        skip_queue: bool,
        keep_settings: bool = False,
        if_revision: str | None = None,
    ) -> PendingLoad:
        """Raises RefusedChangeError for bad fields or an unknown folder. `outcome` raises later errors.

        With `keep_settings`, `model_name` is a model's id, and the other fields amend its present settings.
        Either raises StalePreviewError if `if_revision` is no longer the revision.
        """

    async def plan(
        self, fields: Mapping[str, Any], *, keep_others: bool, keep_settings: bool = False
    ) -> LoadPreview:
        """Previews `load`, even if it does not fit. Raises RefusedChangeError for a fault in the files."""

    async def unload(self, model_id: str, *, skip_queue: bool) -> None:
        """Returns once the memory is freed."""

    async def switch_template(self, model_id: str, template: str | None) -> None:
        """None leaves the model with no template. Raises RefusedChangeError for an unknown or broken one."""

    async def load_adapters(
        self, model_id: str, choices: Sequence[LoraChoice], *, skip_queue: bool
    ) -> dict[str, str]:
        """Returns why each invalid adapter was skipped. Raises RefusedChangeError if the rest do not fit."""

    async def unload_adapters(self, model_id: str, *, skip_queue: bool) -> None: ...

    async def load_embedding(self, name: str, device: str | None) -> None:
        """Returns once the model serves, or raises RefusedChangeError."""

    async def unload_embedding(self) -> None:
        """Returns once the memory is freed."""

    async def reload(self) -> ReloadResult:
        """Returns once the config is applied. Raises RefusedChangeError if it was rejected."""
