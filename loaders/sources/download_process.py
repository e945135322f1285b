"""The child process that runs the Hugging Face hub client for one download."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import list_repo_tree, snapshot_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from loaders.process.channel import frame, read_messages
from loaders.process.child import parent_connection
from loaders.sources.download import TOTAL_BYTES_FILE, DownloadFailed, DownloadJob, DownloadRequest
from loaders.sources.hub import explain_hub_error


def main() -> int:
    connection = parent_connection()
    messages = read_messages(connection, DownloadJob)
    job: DownloadJob = next(messages)
    staging = Path(os.fsdecode(job.staging))
    threading.Thread(target=_exit_with_parent, args=(messages, staging), daemon=True).start()
    threading.Thread(target=_write_total, args=(job.request, staging / TOTAL_BYTES_FILE), daemon=True).start()
    if reason := _download(job.request, staging / "files"):
        connection.sendall(frame(DownloadFailed(reason)))
    return 1 if reason else 0


def _download(request: DownloadRequest, folder: Path) -> str | None:
    """Returns why the download failed, or None."""
    try:
        snapshot_download(
            request.repo_id,
            revision=request.revision,
            token=request.token,
            local_dir=folder,
            allow_patterns=list(request.include) or None,
            ignore_patterns=list(request.exclude) or None,
        )
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        return explain_hub_error(error, request.token)
    # The client keeps metadata for resuming, which a complete folder does not need.
    shutil.rmtree(folder / ".cache/huggingface", ignore_errors=True)
    with contextlib.suppress(OSError):
        (folder / ".cache").rmdir()
    return None if any(folder.glob("*")) else "include and exclude leave none of its files."


def _exit_with_parent(messages: Iterator[object], staging: Path) -> None:
    """The parent sends nothing after the job, so this read returns only when the parent has died."""
    with contextlib.suppress(ConnectionError):
        next(messages, None)
    shutil.rmtree(staging, ignore_errors=True)
    os._exit(1)


def _write_total(request: DownloadRequest, path: Path) -> None:
    """Only the progress bar needs the total. Errors are ignored, because the download reports them too."""
    with contextlib.suppress(Exception):
        tree = list_repo_tree(request.repo_id, recursive=True, revision=request.revision, token=request.token)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        chosen = filter_repo_objects(
            sizes, allow_patterns=list(request.include) or None, ignore_patterns=list(request.exclude) or None
        )
        path.write_text(str(sum(sizes[name] for name in chosen)))


if __name__ == "__main__":
    # A normal exit would wait for the client's threads, which go on with other files after one has failed.
    os._exit(main())
