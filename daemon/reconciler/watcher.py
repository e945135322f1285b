"""Notices that files were saved, however that was done.

File events only make it check sooner. It decides by polling `stat`, because no event comes for the target of
a repointed symlink, for a network file system, or for a folder that is created later.
"""

import asyncio
import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from watchdog.events import FileSystemEvent, FileSystemEventHandler
from watchdog.observers import Observer

_POLL_S = 0.5
_QUIET_S = 0.15  # a file must stay unchanged for this long before it is read
_MAX_WRITE_S = 5.0  # a file that its writer keeps open is read after this long anyway

_Snapshot = dict[Path, tuple[int, int, int, int]]

log = logging.getLogger(__name__)


class Watcher:
    """`paths` gives files and folders. For a folder, it watches the files directly inside."""

    def __init__(self, folder: Path, paths: Callable[[], Iterable[Path]]) -> None:
        self._folder = folder
        self._paths = paths
        self._seen = _take_snapshot(paths())
        self._event_seen = asyncio.Event()
        self._open: set[Path] = set()
        self._written_s: dict[Path, float] = {}  # files that were written to and not yet closed

    async def run(self, on_change: Callable[[set[Path]], None]) -> None:
        observer = Observer()
        try:
            observer.schedule(_Handler(asyncio.get_running_loop(), self._on_event), str(self._folder))
            observer.start()
        except OSError as error:
            log.info("No file events for %s (%s), so it is only polled.", self._folder, error)
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._event_seen.wait(), _POLL_S)
                self._event_seen.clear()
                if changed := await self._settled_changes():
                    on_change(changed)
        finally:
            observer.stop()

    async def _settled_changes(self) -> set[Path]:
        first = await asyncio.to_thread(_take_snapshot, self._paths())
        if first == self._seen:
            return set()
        await asyncio.sleep(_QUIET_S)
        second = await asyncio.to_thread(_take_snapshot, self._paths())
        changed = set()
        for path in second.keys() | self._seen.keys():
            still_open = time.monotonic() - self._written_s.get(path, -_MAX_WRITE_S) < _MAX_WRITE_S
            if first.get(path) == second.get(path) != self._seen.get(path) and not still_open:
                changed.add(path)
        unsettled = {path: status for path, status in self._seen.items() if path not in changed}
        self._seen = unsettled | {path: second[path] for path in changed if path in second}
        return changed

    def _on_event(self, event: FileSystemEvent) -> None:
        path = Path(os.fsdecode(event.dest_path or event.src_path))
        if path not in self._seen:
            return
        if event.event_type == "opened":
            self._open.add(path)
        elif event.event_type == "closed_no_write":
            self._open.discard(path)
        elif event.event_type == "modified" and path in self._open:  # else only its mode or time changed
            self._written_s[path] = time.monotonic()
        else:
            self._open.discard(path)
            self._written_s.pop(path, None)
            self._event_seen.set()


class _Handler(FileSystemEventHandler):
    def __init__(self, loop: asyncio.AbstractEventLoop, on_event: Callable[[FileSystemEvent], None]) -> None:
        self._loop = loop
        self._on_event = on_event

    def on_any_event(self, event: FileSystemEvent) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._on_event, event)


def is_mount_point(file: Path) -> bool:
    """`os.path.ismount` misses a bind mount from the same file system."""
    try:
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return False
    escaped = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % found[0][0], os.fsencode(file.resolve()))
    return any(line.split(b" ")[4] == escaped for line in lines)


def _take_snapshot(paths: Iterable[Path]) -> _Snapshot:
    snapshot = {}
    for path in paths:
        with contextlib.suppress(OSError):
            for file in path.iterdir() if path.is_dir() else [path]:
                with contextlib.suppress(OSError):
                    status = file.stat()
                    snapshot[file] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return snapshot
