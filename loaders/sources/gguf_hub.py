"""Finds one quantization of a hub repository: in the hub's cache, as a download, or as only its headers."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec

from loaders.checkpoint.gguf_file import SUMMARY_SUFFIX, GgufModel, GgufPart, join_parts
from loaders.checkpoint.gguf_header import KnownArrays, parse_header
from loaders.errors import ModelFolderError
from loaders.files.gguf_names import choose_model, find_model, gguf_models, list_files, part_names
from loaders.files.model_folder import read_text
from loaders.models.tensor_info import FileVersion
from loaders.sources.repository import Repository

_PARALLEL_REQUESTS = 8
# This names the file that a hub id without a quantization stood for, which the cache alone cannot tell.
_ONLY_MODEL_FILE = ".gpuloom-gguf"


def cached_gguf(hub_id: str, quantization: str | None) -> Path | None:
    """Looks in every revision, since each quantization stays in the one from which it was downloaded."""
    cache = _cache_folder(hub_id)
    if quantization is None:
        if not (cache / _ONLY_MODEL_FILE).is_file():
            return None
        quantization = read_text(cache / _ONLY_MODEL_FILE)
    newest_last = sorted(cache.glob("snapshots/*/"), key=lambda folder: folder.stat().st_mtime_ns)
    complete = {
        first: folder / first
        for folder in newest_last
        for first in gguf_models(list_files(folder)).values()
        if all((folder / name).is_file() for name in part_names(first))
    }
    first = find_model(gguf_models(complete), quantization)
    return complete[first] if first else None


def choose_files(repository: Repository, quantization: str | None) -> list[str]:
    names = part_names(choose_model(repository.id, repository.sizes, quantization))
    if missing := [name for name in names if name not in repository.sizes]:
        raise ModelFolderError(f"{repository.id} lacks {missing[0]}. Choose another quantization.")
    return names


def download_gguf(repository: Repository, quantization: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    names = choose_files(repository, quantization)
    path = cached_gguf(repository.id, names[0])
    if path is None:
        path, *_ = (Path(hf_hub_download(repository.id, name, revision=repository.commit)) for name in names)
    if quantization is None:
        (_cache_folder(repository.id) / _ONLY_MODEL_FILE).write_text(names[0], "utf-8")
    return path


def read_headers(
    repository: Repository, quantization: str | None, known: KnownArrays | None = None
) -> GgufModel:
    """Fetches no weights. It refuses what `open_gguf` would refuse after the download."""
    names = {f"{repository.id}/{name}": name for name in choose_files(repository, quantization)}
    parts = []
    for shown, name in names.items():
        size = repository.sizes[name]
        header = parse_header(shown, partial(repository.read_range, name), size, known)
        parts.append(GgufPart(shown, FileVersion(size, 0), header))
    return join_parts(parts, lambda part, offset, size: repository.read_range(names[part.path], offset, size))


def fetch_summary(repository: Repository, quantization: str | None, known: KnownArrays | None = None) -> Path:
    """Returns a file from which the model can be planned. It is kept among the hub client's cached assets."""
    from huggingface_hub import cached_assets_path

    first = choose_files(repository, quantization)[0]
    folder = cached_assets_path("gpuloom", repository.id, repository.commit or "main")
    if not (path := folder / (first.replace("/", "--") + SUMMARY_SUFFIX)).is_file():
        content = msgspec.msgpack.encode(read_headers(repository, quantization, known))
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(content)
        Path(file.name).replace(path)
    return path


def fetch_summaries(repository: Repository) -> Iterator[tuple[str, Path | Exception]]:
    """Yields each quantization's label, with its summary or with why there is none."""
    known: KnownArrays = {}

    def fetch(label: str) -> tuple[str, Path | Exception]:
        try:
            return label, fetch_summary(repository, label, known)
        except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
            return label, error

    labels = iter(gguf_models(repository.files))
    # Until the vocabulary is known, each request would fetch it again.
    yield fetch(next(labels))
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        yield from pool.map(fetch, labels)


def _cache_folder(hub_id: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}")
