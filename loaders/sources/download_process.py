"""The child process that runs the Hugging Face hub client for one download."""

import contextlib
import glob
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]
from msgspec.structs import replace

from loaders.checkpoint.config_file import read_model_spec
from loaders.checkpoint.gguf_config import read_gguf_spec
from loaders.errors import ModelFolderError
from loaders.files.gguf_names import gguf_models, holds_only_gguf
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
from loaders.sources.gguf_hub import choose_files, read_headers
from loaders.sources.hub import explain_hub_error, require_tokenizer
from loaders.sources.repository import Repository
from loaders.tokenization.gguf_vocabulary import GgufVocabulary


def main() -> int:
    connection, may_proceed = parent_connection(), threading.Event()
    messages = read_messages(connection, DownloadJob | Proceed)
    job: DownloadJob = next(messages)
    staging = Path(os.fsdecode(job.staging))
    threading.Thread(target=_follow_parent, args=(messages, may_proceed, staging), daemon=True).start()
    try:
        request = _with_quantization(job.request)
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        connection.sendall(frame(DownloadFailed(explain_hub_error(error, job.request.token))))
        return 1
    if job.checks_model and (reason := _why_unservable(request, staging / "config")):
        connection.sendall(frame(Unservable(reason)))
        may_proceed.wait()
    threading.Thread(target=_write_total, args=(request, staging / TOTAL_BYTES_FILE), daemon=True).start()
    if reason := _download(request, staging / "files"):
        connection.sendall(frame(DownloadFailed(reason)))
    return 1 if reason else 0


def _with_quantization(request: DownloadRequest) -> DownloadRequest:
    if request.quantization is None:
        return request
    names = choose_files(
        Repository.listed(request.repo_id, request.revision, request.token), request.quantization
    )
    return replace(request, include=(*map(glob.escape, names), *request.include))


def _why_unservable(request: DownloadRequest, scratch: Path) -> str | None:
    """Returns None also if the hub does not answer, since the download reports that."""
    repository = Repository.listed(request.repo_id, request.revision, request.token)
    if not repository.files or "modules.json" in repository.files:  # That file marks an embedding model.
        return None
    try:
        if holds_only_gguf(chosen := list(_chosen(request, repository.files))):
            if first := next(iter(gguf_models(chosen).values()), None):
                read_gguf_spec(model := read_headers(repository, first))
                GgufVocabulary(model)
            return None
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
        sizes = Repository(request.repo_id, (), request.revision, request.token).sizes
        path.write_text(str(sum(sizes[name] for name in _chosen(request, sizes))))


if __name__ == "__main__":
    # A normal exit would wait for the client's threads, which go on with other files after one has failed.
    os._exit(main())
