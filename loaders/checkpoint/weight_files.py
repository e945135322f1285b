"""Chooses a folder's weight files and lists their tensors, from headers alone."""

import json
import os
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from loaders.checkpoint.pickled import list_pickled_tensors
from loaders.errors import ModelFolderError
from loaders.files.model_folder import (
    LFS_POINTER_START,
    lfs_pointer_error,
    read_json_object,
    unreadable_error,
)
from loaders.models.tensor_info import FileVersion, TensorInfo

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # best first; each may be sharded behind an index
_NOT_THE_MODEL = ("training_args", "optimizer", "scheduler", "adapter_model")  # a trainer's other .bin files


def weight_file_sets(folder: Path) -> Iterator[list[Path]]:
    """Each set that may hold the model: in transformers' order of preference, and whatever is there."""
    for name in WEIGHT_FILES:
        if os.path.lexists(folder / name):
            yield [folder / name]
        if os.path.lexists(folder / f"{name}.index.json"):
            yield [folder / shard for shard in shard_names(folder, name)]
        others = sorted(folder.glob(f"*{Path(name).suffix}"))
        if others := [path for path in others if not path.name.startswith((".", *_NOT_THE_MODEL))]:
            yield others


def shard_names(folder: Path, weights_name: str) -> list[str]:
    if not os.path.lexists(index := folder / f"{weights_name}.index.json"):
        return [weights_name]
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelFolderError(f"{index} has no weight_map. Download the file again.")
    return sorted({str(name) for name in weight_map.values()})


def list_tensors(path: Path) -> dict[str, TensorInfo]:
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER_START)) == LFS_POINTER_START:
                raise lfs_pointer_error(path)
            file.seek(0)
            read = _list_safetensors if path.suffix == ".safetensors" else list_pickled_tensors
            return read(path, file, FileVersion.of(file))
    except OSError as error:
        raise unreadable_error(path, error, "Download it again.") from None
    except (SafetensorError, ValueError) as error:
        raise ModelFolderError(f"{path} is truncated or damaged ({error}). Download it again.") from None


def _list_safetensors(path: Path, file: BinaryIO, version: FileVersion) -> dict[str, TensorInfo]:
    # The library checks the header against the file, but does not tell offsets.
    with safe_open(path, framework="numpy"):
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    places, location, data_start = {}, str(path), file.tell()
    for name, entry in header.items():
        shape = tuple(entry["shape"])
        strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
        offset = data_start + entry["data_offsets"][0]
        places[name] = TensorInfo(location, version, name, entry["dtype"], offset, shape, strides)
    return places


def read_floats(place: TensorInfo) -> NDArray[np.float32]:
    path, size = Path(place.path), place.element_bytes
    try:
        with path.open("rb") as file:
            file.seek(place.offset_bytes)
            content = file.read(place.extent_bytes)
    except OSError as error:
        raise unreadable_error(path, error, "Load it again.") from None
    if len(content) < place.extent_bytes:
        raise ModelFolderError(f"{path} is being written. Load it again once it is complete.")
    strides = [size * stride for stride in place.strides]
    if place.dtype == "BF16":  # numpy has no bfloat16, which is the upper half of a float32
        halves = np.ndarray(place.shape, "<u2", content, strides=strides)
        return (halves.astype(np.uint32) << 16).view(np.float32)
    return np.ndarray(place.shape, f"<f{size}", content, strides=strides).astype(np.float32)
