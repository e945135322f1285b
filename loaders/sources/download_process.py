"""The child process that runs the Hugging Face hub client for one download."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from huggingface_hub import list_repo_tree, snapshot_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from loaders.checkpoint.config_file import read_model_spec
from loaders.checkpoint.weight_files import refuse_gguf
from loaders.errors import ModelFolderError
from loaders.process.channel import frame, read_messages
from loaders.process.child import parent_connection
from loaders.sources.download import (
    TOTAL_BYTES_FILE,
    DownloadFailed,
    DownloadJob,
    DownloadRequest,
    Proceed,
    Unservable,
)
from loaders.sources.encoder import is_encoder_folder
from loaders.sources.hub import explain_hub_error, require_tokenizer
from loaders.sources.repository import Repository


def main() -> int:
    connection, may_proceed = parent_connection(), threading.Event()
    messages = read_messages(connection, DownloadJob | Proceed)
    job: DownloadJob = next(messages)
    staging = Path(os.fsdecode(job.staging))
    threading.Thread(target=_follow_parent, args=(messages, may_proceed, staging), daemon=True).start()
    if job.checks_model and (reason := _why_unservable(job.request, staging / "config")):
        connection.sendall(frame(Unservable(reason)))
        may_proceed.wait()
    threading.Thread(target=_write_total, args=(job.request, staging / TOTAL_BYTES_FILE), daemon=True).start()
    if reason := _download(job.request, staging / "files"):
        connection.sendall(frame(DownloadFailed(reason)))
    return 1 if reason else 0


def _why_unservable(request: DownloadRequest, scratch: Path) -> str | None:
    """Returns None also if the hub does not answer, since the download reports that."""
    repository = Repository.listed(request.repo_id, request.revision, request.token)
    if not repository.files or "modules.json" in repository.files:  # That file marks an embedding model.
        return None
    try:
        refuse_gguf(repository.id, _chosen(request, repository.files))
        repository.refuse_by_file_names()
        if "config.json" not in repository.files:
            is_lora = "adapter_config.json" in repository.files
            return "It is a LoRA adapter, whose repo_type is lora." if is_lora else "It has no config.json."
        if not is_encoder_folder(folder := repository.fetch_config(scratch)):
            read_model_spec(folder)
            require_tokenizer(repository)
    except ModelFolderError as error:
        return str(error).replace(f"{scratch}/", "")
    except Exception:  # The hub client passes on the errors of whichever HTTP library it uses.
        return None
    return None


def _chosen(request: DownloadRequest, names: Iterable[str]) -> Iterator[str]:
    return filter_repo_objects(
        names, allow_patterns=list(request.include) or None, ignore_patterns=list(request.exclude) or None
    )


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


def _follow_parent(messages: Iterator[object], may_proceed: threading.Event, staging: Path) -> None:
    """The messages end only when the parent has died."""
    with contextlib.suppress(ConnectionError):
        for _ in messages:
            may_proceed.set()
    shutil.rmtree(staging, ignore_errors=True)
    os._exit(1)


def _write_total(request: DownloadRequest, path: Path) -> None:
    """Only the progress bar needs the total. Errors are ignored, because the download reports them too."""
    with contextlib.suppress(Exception):
        tree = list_repo_tree(request.repo_id, recursive=True, revision=request.revision, token=request.token)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        path.write_text(str(sum(sizes[name] for name in _chosen(request, sizes))))


if __name__ == "__main__":
    # A normal exit would wait for the client's threads, which go on with other files after one has failed.
    os._exit(main())
