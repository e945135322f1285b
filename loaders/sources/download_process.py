"""The process behind a download. It reads its order from standard input, and prints why it failed."""

import contextlib
import os
import shutil
import sys
import threading
from pathlib import Path

import msgspec
from huggingface_hub import list_repo_tree, snapshot_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from loaders.sources.download import TOTAL_NOTE, DownloadRequest
from loaders.sources.hub import explain_hub_error


def main(staging: Path) -> int:
    download = msgspec.json.decode(sys.stdin.buffer.readline(), type=DownloadRequest)
    threading.Thread(target=_end_with_parent, args=(staging,), daemon=True).start()
    threading.Thread(target=_note_total, args=(download, staging / TOTAL_NOTE), daemon=True).start()
    files = staging / "files"
    try:
        snapshot_download(
            download.repo_id,
            revision=download.revision,
            token=download.token,
            local_dir=files,
            allow_patterns=list(download.include) or None,
            ignore_patterns=list(download.exclude) or None,
        )
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        print(explain_hub_error(error, download.token), flush=True)
        return 1
    # The client's notes for resuming, which a complete folder has no use for.
    shutil.rmtree(files / ".cache/huggingface", ignore_errors=True)
    if (files / ".cache").is_dir() and not any((files / ".cache").iterdir()):
        (files / ".cache").rmdir()
    if not any(files.glob("*")):
        print("include and exclude leave none of its files.", flush=True)
        return 1
    return 0


def _end_with_parent(staging: Path) -> None:
    """The pipe closes when the parent dies, however it dies."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(staging, ignore_errors=True)
    os._exit(1)


def _note_total(download: DownloadRequest, note: Path) -> None:
    """For a progress bar, which can do without. The download meets the same troubles, and reports them."""
    with contextlib.suppress(Exception):
        listing = list_repo_tree(
            download.repo_id, recursive=True, revision=download.revision, token=download.token
        )
        sizes = {entry.path: entry.size for entry in listing if isinstance(entry, RepoFile)}
        chosen = filter_repo_objects(
            sizes,
            allow_patterns=list(download.include) or None,
            ignore_patterns=list(download.exclude) or None,
        )
        note.write_text(str(sum(sizes[path] for path in chosen)))


if __name__ == "__main__":
    # A plain exit would wait for the client's threads, which go on with other files after one has failed.
    os._exit(main(Path(sys.argv[1])))
