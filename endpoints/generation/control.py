"""What the admin routes may ask of the daemon."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from loaders.planner.plan import Plan
from loaders.settings.model import EmbeddingSettings, LoraChoice, ModelSettings


@dataclass(frozen=True)
class PendingLoad:
    """A load that is under way. It goes on whether or not anyone waits for it."""

    model_id: str
    warnings: tuple[str, ...]
    outcome: asyncio.Task[None]  # ends once the model serves, or with a GpuloomError; shield it to wait
    # Modules done, and the modules of "draft" and of "model", which are 0 while nothing is being loaded.
    progress: Callable[[], tuple[int, dict[str, int]]]


@dataclass(frozen=True)
class ReloadResult:
    warnings: tuple[str, ...]
    restart_needed: tuple[str, ...]  # keys whose new value waits for the next start


@dataclass(frozen=True)
class ConfigStatus(ReloadResult):
    error: str | None = None  # why the newest save is not in force
    applying: bool = False


class DaemonControl(Protocol):
    """`fields` are keys of the config's `model:` with JSON values, and include `model_name`."""

    @property
    def folder(self) -> Path:
        """The config's folder, which holds `templates/` and `sampler_overrides/`."""

    @property
    def defaults(self) -> ModelSettings:
        """The config's `model:` section, as it is in force."""

    @property
    def embedding_defaults(self) -> EmbeddingSettings:
        """The config's `embeddings:` section, as it is in force."""

    @property
    def config_status(self) -> ConfigStatus: ...

    async def load(self, fields: Mapping[str, Any], *, keep_others: bool, skip_queue: bool) -> PendingLoad:
        """Raises RefusedChangeError for bad fields or an unknown folder. Later errors are the outcome's."""

    async def plan(self, fields: Mapping[str, Any], *, keep_others: bool) -> tuple[Plan, tuple[str, ...]]:
        """What `load` would lead to, even if it does not fit, and its warnings. Raises RefusedChangeError."""

    async def unload(self, model_id: str, *, skip_queue: bool) -> None:
        """Returns once the memory is back."""

    async def switch_template(self, model_id: str, template: str | None) -> None:
        """None leaves the model with no template. Raises RefusedChangeError for an unknown or broken one."""

    async def load_adapters(
        self, model_id: str, choices: Sequence[LoraChoice], *, skip_queue: bool
    ) -> dict[str, str]:
        """Returns why each unsound one was left out. Raises RefusedChangeError if the rest do not fit."""

    async def unload_adapters(self, model_id: str, *, skip_queue: bool) -> None: ...

    async def load_embedding(self, name: str, device: str | None) -> None:
        """Returns once it serves. Raises RefusedChangeError."""

    async def unload_embedding(self) -> None:
        """Returns once the memory is back."""

    async def reload(self) -> ReloadResult:
        """Returns once the file is in force. Raises RefusedChangeError if it changed nothing."""
