"""Reloads the config when it is saved, or on a signal or a call. The newest valid save wins."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path

from backends.errors import RefusedChangeError
from daemon.config.load import LoadedConfig
from daemon.config.schema import Config
from daemon.config.tree import read_config_text
from daemon.reconciler.context_updater import ContextUpdater
from daemon.reconciler.preparation import Change
from daemon.reconciler.reconciler import Reconciler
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
        self._attempts: list[asyncio.Task[None]] = []  # oldest first; the newest stays when it is done
        self._reading: list[asyncio.Task[None]] = []  # those that have not reached the reconciler yet
        self.context_updater: ContextUpdater | None = None  # The HTTP context needs this reloader first.

    @property
    def status(self) -> ConfigStatus:
        return ConfigStatus(
            self._reconciler.current.desired.warnings,
            self._restart_needed(self._reconciler.settings),
            self.context_updater.file_errors if self.context_updater else {},
            self._error,
            applying=any(not attempt.done() for attempt in self._attempts),
        )

    def start_up(self) -> asyncio.Task[None]:
        """A save may take over from the start-up, and the task then ends with the newest save."""

        async def start_up() -> None:
            await asyncio.wait([first])
            if first.cancelled():
                await self._wait_for_newest()
            else:
                first.result()

        self._attempts.append(first := self._reconciler.start())
        return self._reconciler.spawn(start_up())

    def begin(self, explicit: bool) -> None:
        """An `explicit` reload comes from a signal or a call, so its file is not taken to be half-written."""
        if explicit and self.context_updater:
            self.context_updater.reread()
        attempt = self._reconciler.spawn(self._attempt(explicit))
        self._attempts = [*(older for older in self._attempts if not older.done()), attempt]
        self._reading = [*(older for older in self._reading if not older.done()), attempt]

    async def reload(self) -> ReloadResult:
        self.begin(explicit=True)
        (await self._wait_for_newest()).result()
        status = self.status
        return ReloadResult(status.warnings, status.restart_needed, status.file_errors)

    async def _wait_for_newest(self) -> asyncio.Task[None]:
        while not (newest := self._attempts[-1]).done():
            await asyncio.wait([newest])
        return newest

    async def _attempt(self, explicit: bool) -> None:
        before = self._reconciler.current.desired.loaded
        try:
            loaded, text = await asyncio.to_thread(self._read, before, explicit)
            # An older attempt that is still reading must not reach the reconciler after this one.
            while (attempt := self._reading.pop(0)) is not asyncio.current_task():
                attempt.cancel()
            await self._reconciler.apply(Change.reload(loaded))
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
        if asyncio.current_task() is self._attempts[-1]:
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
        self._reconciler = reconciler
        self._reloader = reloader
        self._context_updater = reloader.context_updater = context_updater
        self._watcher = Watcher(config_file.parent, lambda: [config_file, *context_updater.side_files])

    async def run(self) -> None:
        for file in (self._config_file, self._reconciler.settings.keys_file):
            if is_mount_point(file):
                log.warning(
                    "%s is mounted by itself, so a save by rename will never show. Mount its folder.", file
                )
        await self._watcher.run(self._follow)

    def _follow(self, changed: set[Path]) -> None:
        self._context_updater.reread(changed)
        templates = [path for path in changed if path.parent == self._templates and path.suffix == ".jinja"]
        if templates or self._config_file in changed:
            self._reloader.begin(explicit=False)
