"""Reloads the config when it is saved, or on a signal or a call. The newest valid save wins."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import cast

from backends.errors import RefusedChangeError
from daemon.config.load import LoadedConfig
from daemon.config.schema import Config
from daemon.config.tree import read_config_text
from daemon.reconciler.context_updater import ContextUpdater
from daemon.reconciler.reconciler import Change, Reconciler
from daemon.reconciler.watcher import Watcher, is_mount_point
from endpoints.generation.control import ConfigStatus, ReloadResult
from loaders.errors import GpuloomError

_START_UP_KEYS = ("network.host", "network.port", "developer.realtime_process_priority")

log = logging.getLogger(__name__)


class Reloader:
    def __init__(self, reconciler: Reconciler, read_config: Callable[[], LoadedConfig]) -> None:
        self._reconciler = reconciler
        self._read_config = read_config
        self._at_start = reconciler.current.desired.loaded
        self._applied_text = _text_of(self._at_start.path)
        self._error: str | None = None
        # Each attempt with the config that it has read, oldest first. The newest stays when it is done.
        self._attempts: dict[asyncio.Task[None], Config | None] = {}

    @property
    def status(self) -> ConfigStatus:
        desired = self._reconciler.current.desired
        applying = any(not attempt.done() for attempt in self._attempts)
        return ConfigStatus(desired.warnings, self._restart_needed(desired.loaded), {}, self._error, applying)

    def start_up(self) -> asyncio.Task[None]:
        """A save may cancel the start-up, just as it may cancel an earlier save."""
        self._attempts[self._reconciler.start()] = self._at_start.config
        return self._newest

    def begin(self, explicit: bool) -> None:
        """An `explicit` reload comes from a signal or a call, so its file is not taken to be half-written."""
        self._attempts = {attempt: config for attempt, config in self._attempts.items() if not attempt.done()}
        self._attempts[self._reconciler.spawn(self._attempt(list(self._attempts), explicit))] = None

    async def reload(self) -> ReloadResult:
        self.begin(explicit=True)
        while not (newest := self._newest).done():
            await asyncio.wait([newest])
        newest.result()
        status = self.status
        return ReloadResult(status.warnings, status.restart_needed, status.file_errors)

    @property
    def _newest(self) -> asyncio.Task[None]:
        return next(reversed(self._attempts))

    async def _attempt(self, earlier: list[asyncio.Task[None]], explicit: bool) -> None:
        before = self._reconciler.current.desired.loaded
        try:
            loaded, text = await asyncio.to_thread(self._read, before, explicit)
            change = Change.reload(loaded)
            self._attempts[cast("asyncio.Task[None]", asyncio.current_task())] = loaded.config
            # Saving the same config again does not interrupt its load.
            outdated = [task for task in earlier if not task.done() and self._attempts[task] != loaded.config]
            if outdated:  # only a save that is valid may interrupt them
                await self._reconciler.prepare(change)
                for attempt in outdated:
                    attempt.cancel()
            await self._reconciler.apply(change)
        except GpuloomError as error:
            log.error("The config was not applied, and the last good one stays: %s", error)
            self._record_result(str(error))
            raise RefusedChangeError(str(error)) from None
        self._applied_text = text
        self._record_result(None)
        for warning in loaded.warnings:
            if warning not in before.warnings:
                log.warning("%s", warning)
        if keys := self._restart_needed(loaded):
            log.warning("A restart is needed for %s to change.", " and ".join(keys))
        log.info("The config is in force.")

    def _record_result(self, error: str | None) -> None:
        if asyncio.current_task() is self._newest:
            self._error = error

    def _read(self, before: LoadedConfig, explicit: bool) -> tuple[LoadedConfig, str]:
        text = _text_of(before.path)
        loaded = self._read_config()
        if before.path and not loaded.path:
            raise GpuloomError(f"{before.path} is gone.")
        if before.path and text != self._applied_text:
            # An editor may truncate the file first and write it afterwards. That must not unload the models.
            lines = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
            if not any(line.strip("- \t.") for line in lines):
                raise GpuloomError(f"{before.path} is empty.")
            lost_every_model = _names_models(before.config) and not _names_models(loaded.config)
            lost_every_model |= bool(before.config.served_models) and not loaded.config.served_models
            if lost_every_model and self._applied_text.startswith(text) and not explicit:
                raise GpuloomError(
                    f"{before.path} looks cut off, before its models. If that is meant, send SIGHUP or call "
                    "/v1/config/reload."
                )
        return loaded, text

    def _restart_needed(self, loaded: LoadedConfig) -> tuple[str, ...]:
        now, at_start = loaded.config, self._at_start.config
        return tuple(key for key in _START_UP_KEYS if attrgetter(key)(now) != attrgetter(key)(at_start))


def _names_models(config: Config) -> bool:
    return bool(config.served_models or config.embeddings.embedding_model_name)


def _text_of(path: Path | None) -> str:
    with contextlib.suppress(GpuloomError):  # loading the config reports it
        if path:
            return read_config_text(path).text
    return ""


class FileFollower:
    """Watches the config, keys, templates and presets, and reloads whichever was saved."""

    def __init__(
        self, config_file: Path, reconciler: Reconciler, reloader: Reloader, context_updater: ContextUpdater
    ) -> None:
        self._config_file = config_file
        self._templates = config_file.parent / "templates"
        self._presets = config_file.parent / "sampler_overrides"
        self._reconciler = reconciler
        self._reloader = reloader
        self._context_updater = context_updater
        self._watcher = Watcher(
            config_file.parent, lambda: [config_file, self._keys_file, self._templates, self._presets]
        )

    async def run(self) -> None:
        for file in (self._config_file, self._keys_file):
            if is_mount_point(file):
                log.warning(
                    "%s is mounted by itself, so a save by rename will never show. Mount its folder.", file
                )
        await self._watcher.run(self._follow)

    @property
    def _keys_file(self) -> Path:
        return self._reconciler.current.desired.loaded.keys_file

    def _follow(self, changed: set[Path]) -> None:
        if self._keys_file in changed:
            self._context_updater.reread_keys()
        if any(path.parent == self._presets for path in changed):
            self._context_updater.presets.refresh()
        templates = [path for path in changed if path.parent == self._templates and path.suffix == ".jinja"]
        if templates or self._config_file in changed:
            self._reloader.begin(explicit=False)
