"""The files that the daemon follows, and what a save of each sets off."""

import logging
from pathlib import Path

from daemon.live.http_state import HttpState
from daemon.live.reconciler import Reconciler
from daemon.live.reloader import Reloader
from daemon.live.watcher import Watcher, is_mount_point

log = logging.getLogger(__name__)


class FileFollower:
    def __init__(
        self, config_file: Path, reconciler: Reconciler, reloader: Reloader, http_state: HttpState
    ) -> None:
        self._config_file = config_file
        self._templates = config_file.parent / "templates"
        self._presets = config_file.parent / "sampler_overrides"
        self._reconciler = reconciler
        self._reloader = reloader
        self._http_state = http_state
        self._watcher = Watcher(
            config_file.parent, lambda: [config_file, self._keys_file, self._templates, self._presets]
        )

    async def run(self) -> None:
        for file in (self._config_file, self._keys_file):
            if is_mount_point(file):
                log.warning(
                    "%s is mounted by itself, so a save by rename will never show. Mount its folder.",
                    file,
                )
        await self._watcher.run(self._follow)

    @property
    def _keys_file(self) -> Path:
        return self._reconciler.current.desired.loaded.keys_file

    def _follow(self, changed: set[Path]) -> None:
        if self._keys_file in changed:
            self._http_state.reread_keys()
        if any(path.parent == self._presets for path in changed):
            self._http_state.presets.refresh()
        templates = [path for path in changed if path.parent == self._templates and path.suffix == ".jinja"]
        if templates or self._config_file in changed:
            self._reloader.begin(explicit=False)
