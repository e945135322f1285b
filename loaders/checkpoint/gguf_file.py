"""Opens a GGUF model, which is one file or a split set, and checks that it is complete."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from loaders.checkpoint.gguf_header import (
    Header,
    ReadRange,
    StoredArray,
    TensorEntry,
    decode_array,
    parse_header,
)
from loaders.checkpoint.gguf_ollama import standard_header
from loaders.errors import ModelFolderError
from loaders.files.gguf_names import part_names
from loaders.files.model_folder import open_model_file, read_bytes
from loaders.models.tensor_info import FileVersion

T = TypeVar("T")

# A file with this suffix holds only a `GgufModel`. A plan of a hub model needs no more.
SUMMARY_SUFFIX = ".gguf-summary"
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_MAX_ROPE_FACTORS = 256


class GgufPart(NamedTuple):
    path: str
    version: FileVersion
    header: Header


class GgufModel(msgspec.Struct, frozen=True, dict=True):
    parts: tuple[GgufPart, ...]  # The first has the metadata.
    tensors: dict[str, tuple[int, TensorEntry]]  # each with the index of its part
    rope_factors: dict[str, tuple[float, ...]]  # the values of the `ROPE_TENSORS`

    @property
    def name(self) -> str:
        return self.parts[0].path

    @property
    def metadata(self) -> dict[str, Any]:
        return self.parts[0].header.metadata

    @property
    def arrays(self) -> dict[str, StoredArray]:
        return self.parts[0].header.arrays

    def read_keys(self, prefix: str, kind: type[T]) -> T:
        """Validates the keys that start with `prefix`. The fields of `kind` name them without it."""
        own = {
            key.removeprefix(prefix): value for key, value in self.metadata.items() if key.startswith(prefix)
        }
        try:
            return msgspec.convert(own, kind)
        except msgspec.ValidationError as error:
            raise ModelFolderError(
                f"{self.name}, under {prefix!r}: {error!s:.300}. Convert it again."
            ) from None

    def read_array(self, key: str, item_type: type[T]) -> list[T]:
        """A missing array is empty."""
        if (array := self.arrays.get(key)) is None:
            return []
        items = decode_array(array, _read_range(self.parts[0], array.offset_bytes, array.size_bytes))
        try:
            return msgspec.convert(items, list[item_type])  # type: ignore[valid-type]
        except msgspec.ValidationError as error:
            raise ModelFolderError(f"{self.name}, in {key}: {error}. Convert it again.") from None


def is_gguf(path: Path) -> bool:
    """A model is a folder or a GGUF file. The name says nothing, since Ollama's files have no extension."""
    return os.path.isfile(path)  # noqa: PTH113 - never raises


def open_gguf(path: Path) -> GgufModel:
    """`path` may be any part of a split set."""
    if path.suffix == SUMMARY_SUFFIX:
        try:
            return msgspec.msgpack.decode(read_bytes(path), type=GgufModel)
        except msgspec.DecodeError:
            raise ModelFolderError(f"{path} is damaged. Delete it, and it will be fetched again.") from None
    parts = []
    for name in part_names(path.name):
        with open_model_file(
            path.with_name(name), f"It is a part of {path.name}: download all of them."
        ) as file:
            version = FileVersion.of(file)
        parts.append(_open_part(path.with_name(name), version))
    return join_parts(parts, _read_range)


def join_parts(parts: Sequence[GgufPart], read: Callable[[GgufPart, int, int], bytes]) -> GgufModel:
    parts = [part._replace(header=standard_header(part.path, part.header)) for part in parts]
    tensors: dict[str, tuple[int, TensorEntry]] = {}
    for index, (path, _, header) in enumerate(parts):
        stated = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if stated != (index, len(parts)):
            raise ModelFolderError(
                f"{path} says that its split.no and split.count are {stated!r:.100}, but its name says "
                f"otherwise. Keep all parts in one folder, under names such as NAME-00001-of-00002.gguf."
            )
        for name, entry in header.tensors.items():
            if tensors.setdefault(name, (index, entry))[0] != index:
                raise ModelFolderError(f"{path} repeats the tensor {name!r:.100}. Download all parts again.")
    if (expected := parts[0].header.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ModelFolderError(
            f"The parts of {parts[0].path} have {len(tensors)} tensors instead of {expected!r:.100}. "
            "Download all parts again."
        )
    rope_factors = {}
    for name in tensors.keys() & ROPE_TENSORS:
        index, (type_name, shape, offset) = tensors[name]
        if type_name != "F32" or len(shape) != 1 or shape[0] > _MAX_ROPE_FACTORS:
            raise ModelFolderError(f"{parts[index].path}: {name} cannot be {type_name} {list(shape)}.")
        rope_factors[name] = tuple(np.frombuffer(read(parts[index], offset, 4 * shape[0]), "<f4").tolist())
    return GgufModel(tuple(parts), tensors, rope_factors)


@lru_cache(maxsize=64)  # The spec, the tensors and the tokenizer each ask, on every reload.
def _open_part(path: Path, version: FileVersion) -> GgufPart:
    return GgufPart(str(path), version, parse_header(str(path), _reader(path, version), version.size_bytes))


def _read_range(part: GgufPart, offset: int, size: int) -> bytes:
    return _reader(Path(part.path), part.version)(offset, size)


def _reader(path: Path, version: FileVersion) -> ReadRange:
    def read(offset: int, size: int) -> bytes:
        with open_model_file(path, "Load the model again.") as file:
            if FileVersion.of(file) != version:
                raise ModelFolderError(f"{path} is being written. Load it again once it is complete.")
            file.seek(offset)
            return file.read(size)

    return read
