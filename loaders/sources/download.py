"""Downloads a hub repository into a new folder, which appears only once it is complete.

The hub client cannot be interrupted, so it runs in a child process, which can be killed.
"""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from loaders.errors import GpuloomError
from loaders.process.channel import FrameDecoder, frame
from loaders.process.child import start_child

TOTAL_BYTES_FILE = "total_bytes"  # The child writes this into the staging folder once it knows the size.

_PROGRESS_INTERVAL_S = 0.25

OnProgress = Callable[[int, int | None], None]  # Takes the bytes so far, and the total if it is known.
# Takes a warning that gpuloom cannot serve the model. No weights are fetched before it returns.
OnUnservable = Callable[[str], Awaitable[None]]


class DownloadError(GpuloomError):
    """A download was refused or failed, and nothing of it is left."""


class DownloadRequest(msgspec.Struct, frozen=True):
    repo_id: str
    revision: str | None = None
    token: str | None = None
    include: tuple[str, ...] = ()  # Glob patterns. With none, every file is included.
    exclude: tuple[str, ...] = ()
    quantization: str | None = None  # Only the files of this GGUF model are included.


class DownloadJob(msgspec.Struct, frozen=True, tag=True):
    """This is sent over the child's socket, since any user could read the token on a command line."""

    request: DownloadRequest
    staging: bytes  # A path need not be valid UTF-8.
    checks_model: bool


class Unservable(msgspec.Struct, frozen=True, tag=True):
    """After sending this, the child waits for `Proceed`."""

    reason: str


class Proceed(msgspec.Struct, frozen=True, tag=True):
    pass


class DownloadFailed(msgspec.Struct, frozen=True, tag=True):
    reason: str


async def download_repository(
    request: DownloadRequest,
    folder: Path,
    on_progress: OnProgress | None = None,
    on_unservable: OnUnservable | None = None,
) -> None:
    """Cancelling this, or raising in `on_unservable`, ends the transfer and deletes what had arrived."""
    staging = await asyncio.to_thread(_make_staging, folder)
    poller = asyncio.create_task(_poll_progress(staging, on_progress)) if on_progress else None
    try:
        await _transfer(request, staging, on_unservable)
        if poller and on_progress:
            poller.cancel()
            done_bytes, _ = await asyncio.to_thread(_measure, staging)
            on_progress(done_bytes, done_bytes)
        await asyncio.to_thread(_publish, staging / "files", folder)
    finally:
        if poller:
            poller.cancel()
        await asyncio.to_thread(shutil.rmtree, staging, ignore_errors=True)


async def _poll_progress(staging: Path, on_progress: OnProgress) -> None:
    reported = None
    while True:
        if (measured := await asyncio.to_thread(_measure, staging)) != reported:
            on_progress(*(reported := measured))
        await asyncio.sleep(_PROGRESS_INTERVAL_S)


def _measure(staging: Path) -> tuple[int, int | None]:
    """Reads progress from the disk, since the hub client's own reports differ by release and by storage."""
    done_bytes, total_bytes = 0, None
    for parent, _, names in os.walk(staging / "files"):
        is_metadata = Path(parent).is_relative_to(staging / "files/.cache/huggingface")
        for name in names:
            with suppress(OSError):  # The client moves each file when it is complete.
                if not is_metadata or name.endswith(".incomplete"):
                    done_bytes += Path(parent, name).stat().st_size
    with suppress(OSError, ValueError):
        total_bytes = max(done_bytes, int((staging / TOTAL_BYTES_FILE).read_text()))
    return done_bytes, total_bytes


def _make_staging(folder: Path) -> Path:
    try:
        # This also reports a name that the file system refuses, before any bytes are transferred.
        folder.lstat()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise _write_error(folder, error) from error
    else:
        raise _exists_error(folder)
    try:
        # The nearest existing ancestor is on the right file system for the rename, and needs no cleanup.
        parent = next(ancestor for ancestor in folder.parents if ancestor.is_dir())
        return Path(tempfile.mkdtemp(prefix=".download-", dir=parent))
    except OSError as error:
        raise _write_error(folder, error) from error


async def _transfer(request: DownloadRequest, staging: Path, on_unservable: OnUnservable | None) -> None:
    loop, job = asyncio.get_running_loop(), DownloadJob(request, os.fsencode(staging), bool(on_unservable))
    decoder: FrameDecoder[Unservable | DownloadFailed] = FrameDecoder(Unservable | DownloadFailed)
    failures: list[DownloadFailed] = []
    # The child is quiet because the hub client's own log may quote the token.
    with start_child("loaders.sources.download_process", quiet=True) as child:
        try:
            child.connection.setblocking(False)
            with suppress(ConnectionError):
                await loop.sock_sendall(child.connection, frame(job))
                while data := await loop.sock_recv(child.connection, 2**16):
                    for message in decoder.feed(data):
                        if isinstance(message, DownloadFailed):
                            failures.append(message)
                        elif on_unservable:
                            await on_unservable(f"gpuloom cannot serve {request.repo_id}. {message.reason}")
                            await loop.sock_sendall(child.connection, frame(Proceed()))
            await child.exited()
        finally:
            child.kill()  # After a cancellation, it must stop writing before the staging folder is deleted.
            exit_code = await child.exited()
    if exit_code != 0:
        reason = failures[0].reason if failures else f"its process ended with status {exit_code}."
        raise DownloadError(f"{request.repo_id} could not be downloaded: {reason}")


def _publish(files: Path, folder: Path) -> None:
    try:
        # A rename would replace an empty folder that was made meanwhile, so the name is claimed first.
        folder.mkdir(parents=True)
        files.rename(folder)
    except FileExistsError:
        raise _exists_error(folder) from None
    except OSError as error:
        raise _write_error(folder, error) from error


def _exists_error(folder: Path) -> DownloadError:
    return DownloadError(f"{folder} exists already. Choose another folder_name, or delete it first.")


def _write_error(folder: Path, error: OSError) -> DownloadError:
    return DownloadError(f"Cannot make {folder}: {error.strerror}.")
