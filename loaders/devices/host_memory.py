"""The host's memory, as far as this process may use it."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from loaders.devices.device import GIB


class HostMemory(NamedTuple):
    total_bytes: int
    free_bytes: int


class _CgroupFiles(NamedTuple):
    mount: str
    limit: str
    usage: str
    page_cache_keys: tuple[str, ...]


_VERSION_2 = _CgroupFiles("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))
_VERSION_1 = _CgroupFiles(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def read_host_memory(root: Path = Path("/")) -> HostMemory:
    """Returns the tightest bound among the machine's memory, our cgroup's limit and its ancestors'."""
    machine = psutil.virtual_memory()
    bounds = [HostMemory(machine.total, machine.available), *_cgroup_bounds(root)]
    return HostMemory(min(bound.total_bytes for bound in bounds), min(bound.free_bytes for bound in bounds))


def read_integrated_gpu_memory() -> HostMemory:
    """A plan fills a GPU, so a sixteenth of the host's memory, and at least 2 GiB, stays with the host."""
    total_bytes, free_bytes = read_host_memory()
    kept_bytes = max(2 * GIB, total_bytes // 16)
    return HostMemory(max(0, total_bytes - kept_bytes), max(0, free_bytes - kept_bytes))


def _cgroup_bounds(root: Path) -> Iterator[HostMemory]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _VERSION_1 if controllers else _VERSION_2
        own = PurePosixPath(group.lstrip("/"))
        for ancestor in (own, *own.parents):
            if bound := _read_bound(root / files.mount / ancestor, files):
                yield bound


def _read_bound(folder: Path, files: _CgroupFiles) -> HostMemory | None:
    try:
        limit = int((folder / files.limit).read_text())
        usage = int((folder / files.usage).read_text())
    except (OSError, ValueError):
        return None  # a container mounts only its own group, and "max" means no limit
    return HostMemory(limit, min(limit, max(0, limit - usage + _page_cache_bytes(folder, files))))


def _page_cache_bytes(folder: Path, files: _CgroupFiles) -> int:
    """Usage includes the page cache, such as a model that was just downloaded, which is reclaimable."""
    try:
        rows = [line.split() for line in (folder / "memory.stat").read_text().splitlines()]
    except OSError:
        return 0
    return sum(int(row[1]) for row in rows if row and row[0] in files.page_cache_keys)
