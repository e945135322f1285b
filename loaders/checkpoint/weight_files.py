"""Finds a folder's weight files, reads their headers, and recognizes formats that gpuloom cannot load."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from loaders.checkpoint.pickled import list_pickled_tensors
from loaders.errors import ModelFolderError
from loaders.files.model_folder import TRAINER_FILES, open_model_file, read_json_object
from loaders.models.tensor_info import FileVersion, TensorInfo
from loaders.models.weight_format import DOWNLOAD_ADVICE

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference; each may be sharded
_FORMATS_BY_SUFFIX = {".q_invperm": "EXL2", ".W_q": "HQQ", ".biases": "MLX"}
_FORMATS_BY_SUFFIX |= {".weight.absmax": "bitsandbytes", ".SCB": "bitsandbytes"}


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def weight_file_sets(folder: Path) -> Iterator[list[Path]]:
    """Yields each set of files that may hold the model, in transformers' order of preference."""
    for name in WEIGHT_FILES:
        if os.path.lexists(folder / name):
            yield [folder / name]
        if os.path.lexists(folder / f"{name}.index.json"):
            yield [folder / shard for shard in shard_names(folder, name)]
        others = sorted(folder.glob(f"*{Path(name).suffix}"))
        if others := [path for path in others if not path.name.startswith((".", *TRAINER_FILES))]:
            yield others


def shard_names(folder: Path, weights_name: str) -> list[str]:
    if not os.path.lexists(index := folder / f"{weights_name}.index.json"):
        return [weights_name]
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelFolderError(f"{index} has no weight_map. Download the file again.")
    return sorted({str(name) for name in weight_map.values()})


def list_tensors(path: Path) -> dict[str, TensorInfo]:
    read = _list_safetensors if path.suffix == ".safetensors" else list_pickled_tensors
    try:
        with open_model_file(path, "Download it again.") as file:
            return read(path, file, FileVersion.of(file))
    except (SafetensorError, ValueError, msgspec.DecodeError) as error:
        raise ModelFolderError(f"{path} is truncated or damaged ({error}). Download it again.") from None


def _list_safetensors(path: Path, file: BinaryIO, version: FileVersion) -> dict[str, TensorInfo]:
    # safe_open validates the header against the file, but does not expose the offsets.
    with safe_open(path, framework="numpy"):
        content = file.read(int.from_bytes(file.read(8), "little"))
    header = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)
    # A model with hundreds of experts has 300,000 tensors, but few shapes.
    strides = cache(lambda shape: tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))))
    entries = map(msgspec.json.Decoder(_HeaderEntry).decode, header.values())
    location, start = str(path), file.tell()
    return {
        name: TensorInfo(
            location,
            version,
            name,
            entry.dtype,
            start + entry.data_offsets[0],
            entry.shape,
            strides(entry.shape),
        )
        for name, entry in zip(header, entries, strict=True)
    }


def read_floats(tensor: TensorInfo) -> NDArray[np.float32]:
    if tensor.dtype == "BF16":  # numpy has no bfloat16, which is the upper half of a float32
        return (read_array(tensor, "u").astype(np.uint32) << 16).view(np.float32)
    return read_array(tensor, "f").astype(np.float32)


def read_array(tensor: TensorInfo, kind: Literal["f", "i", "u"]) -> NDArray[Any]:
    """Reads the elements as this kind of numpy's, whatever their dtype."""
    with open_model_file(Path(tensor.path), "Load it again.") as file:
        file.seek(tensor.offset_bytes)
        content = file.read(tensor.extent_bytes)
    if len(content) < tensor.extent_bytes:
        raise ModelFolderError(f"{tensor.path} is being written. Load it again once it is complete.")
    strides = [tensor.element_bytes * stride for stride in tensor.strides]
    return np.ndarray(tensor.shape, f"<{kind}{tensor.element_bytes}", content, strides=strides)


def refuse_unsupported_folder(folder: Path) -> None:
    """Detects the formats that config.json does not declare. This is quick enough for a plan."""
    names = [path.name for path in folder.glob("*")]
    if "params.json" in names and "config.json" not in names:
        raise native_format_error(folder)
    if converted := min(folder.glob("output*.safetensors"), default=None):  # ExLlamaV2's file names
        try:
            tensors = list_tensors(converted)
        except ModelFolderError:
            return  # A load reports a damaged file.
        if error := unsupported_tensors_error(folder, tensors):
            raise error


def native_format_error(source: object) -> ModelFolderError:
    return ModelFolderError(
        f"{source} holds a model only in Mistral's or Meta's own format (params.json and consolidated "
        "weights), which gpuloom does not read. Download its Hugging Face version, which has config.json and "
        "model*.safetensors."
    )


def unsupported_tensors_error(folder: Path, tensor_names: Iterable[str]) -> ModelFolderError | None:
    for suffix in (suffix for name in tensor_names for suffix in _FORMATS_BY_SUFFIX if name.endswith(suffix)):
        return _unsupported_error(folder, _FORMATS_BY_SUFFIX[suffix])
    return None


def _unsupported_error(source: object, name: str) -> ModelFolderError:
    return ModelFolderError(f"{source} holds {name} weights, which gpuloom does not read. {DOWNLOAD_ADVICE}.")
