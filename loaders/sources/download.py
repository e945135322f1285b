"""Downloads a hub repository into a new folder, which appears only once it is complete.

The hub client cannot be interrupted, so it runs in a process of its own, which can be ended.
"""

import asyncio
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from loaders.errors import GpuloomError

TOTAL_NOTE = "total_bytes"  # a file beside the arriving ones, once the hub has told their sizes

_PROGRESS_INTERVAL_S = 0.25

OnProgress = Callable[[int, int | None], None]  # bytes so far, and of the whole if that is known


class DownloadError(GpuloomError):
    """A download was refused or failed, and nothing of it is left."""


class DownloadRequest(msgspec.Struct, frozen=True):
    repo_id: str
    revision: str | None = None
    token: str | None = None
    include: tuple[str, ...] = ()  # patterns; none means every file
    exclude: tuple[str, ...] = ()


async def download_repository(
    download: DownloadRequest, target: Path, on_progress: OnProgress | None = None
) -> None:
    """Cancelling this ends the transfer and deletes what had arrived."""
    staging = await asyncio.to_thread(_make_staging, target)
    watching = asyncio.create_task(_watch(staging, on_progress)) if on_progress else None
    try:
        await _transfer(download, staging)
        if watching and on_progress:
            watching.cancel()
            done_bytes, _ = await asyncio.to_thread(_measure, staging)
            on_progress(done_bytes, done_bytes)
        await asyncio.to_thread(_publish, staging / "files", target)
    finally:
        if watching:
            watching.cancel()
        await asyncio.to_thread(shutil.rmtree, staging, ignore_errors=True)


async def _watch(staging: Path, on_progress: OnProgress) -> None:
    reported = None
    while True:
        if (measured := await asyncio.to_thread(_measure, staging)) != reported:
            on_progress(*(reported := measured))
        await asyncio.sleep(_PROGRESS_INTERVAL_S)


def _measure(staging: Path) -> tuple[int, int | None]:
    """From the disk, since the hub client's own reports differ by release and by kind of storage."""
    done_bytes, total_bytes = 0, None
    for folder, _, names in os.walk(staging / "files"):
        is_notes = Path(folder).is_relative_to(staging / "files/.cache/huggingface")
        for name in names:
            with suppress(OSError):  # a file that is complete is moved
                if not is_notes or name.endswith(".incomplete"):
                    done_bytes += Path(folder, name).stat().st_size
    with suppress(OSError, ValueError):
        total_bytes = max(done_bytes, int((staging / TOTAL_NOTE).read_text()))
    return done_bytes, total_bytes


def _make_staging(target: Path) -> Path:
    try:
        # A file system's own limits on names show here, rather than after the transfer.
        target.lstat()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise _unwritable(target, error) from error
    else:
        raise _taken(target)
    try:
        # In the nearest folder that exists: a rename needs one file system, and a failure leaves no folders.
        parent = next(each for each in target.parents if each.is_dir())
        return Path(tempfile.mkdtemp(prefix=".download-", dir=parent))
    except OSError as error:
        raise _unwritable(target, error) from error


async def _transfer(download: DownloadRequest, staging: Path) -> None:
    # -P keeps the working folder off the module path: TabbyAPI's has packages with our names.
    search_path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "loaders.sources.download_process", staging),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,  # the client's own log may quote the token
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    try:
        # On standard input, as every user of the machine can read a command line.
        process.stdin.write(msgspec.json.encode(download) + b"\n")
        problem = (await process.stdout.read()).decode(errors="replace").strip()
        await process.wait()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
        process.stdin.close()
    if process.returncode != 0:
        problem = problem or f"its process ended with status {process.returncode}."
        raise DownloadError(f"{download.repo_id} could not be downloaded: {problem}")


def _publish(files: Path, target: Path) -> None:
    try:
        # A rename would replace an empty folder that was made meanwhile, so the name is claimed first.
        target.mkdir(parents=True)
        files.rename(target)
    except FileExistsError:
        raise _taken(target) from None
    except OSError as error:
        raise _unwritable(target, error) from error


def _taken(target: Path) -> DownloadError:
    return DownloadError(f"{target} exists already. Choose another folder_name, or delete it first.")


def _unwritable(target: Path, error: OSError) -> DownloadError:
    return DownloadError(f"Cannot make {target}: {error.strerror}.")
