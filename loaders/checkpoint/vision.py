"""Finds a folder's image encoder: its part of config.json, its processor's config, and its tensors."""

import re
from math import prod
from pathlib import Path
from typing import Any

import msgspec

from loaders.checkpoint.finder import index_weights
from loaders.checkpoint.tensor_index import TensorIndex
from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_json_object, read_optional_json
from loaders.models.spec import ModelSpec
from loaders.models.tensor_info import FLOAT_DTYPES, Checkpoint, StoredTensor, TensorInfo
from loaders.models.vision import Vision, vision_from_config

PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
VISION = "vision:"  # In a `Checkpoint`, the encoder's tensors have this before their stored names.

IN_THE_ENCODER = re.compile(
    r"(?:^|\.)(?:visual|vision_\w+|embed_vision|multi_modal_projector|connector|perception_emb_norm)\."
)


def read_vision(folder: Path, spec: ModelSpec) -> Vision:
    """A plan needs no weights, so they are checked only if the folder has any."""
    try:
        preprocessor = read_preprocessor_config(folder)
        vision = vision_from_config(read_json_object(folder / "config.json"), preprocessor, spec.hidden_size)
    except msgspec.ValidationError as error:
        raise ModelFolderError(
            f"its vision_config or image processor's config is not valid: {error}"
        ) from None
    except ValueError as error:
        raise ModelFolderError(str(error)) from None
    try:
        tensors = _vision_tensors(index := index_weights(folder, spec))
    except ModelFolderError:
        return vision
    if index.errors:  # Shards are still to be downloaded, or else the load reports them.
        return vision
    if not preprocessor:
        raise ModelFolderError(f"{folder} has no {PREPROCESSOR_FILES[0]}. Copy it from its repository")
    if quantized := next((tensor for tensor in tensors if tensor.dtype not in FLOAT_DTYPES), None):
        raise ModelFolderError(f"its image encoder is quantized ({quantized.name} is {quantized.dtype})")
    # The count in the spec is an upper bound, by a few biases and norms.
    if sum(prod(tensor.shape) for tensor in tensors) < 0.9 * vision.num_parameters:
        raise ModelFolderError(f"the weight files in {folder} lack its image encoder")
    return vision


def read_preprocessor_config(folder: Path) -> dict[str, Any]:
    """transformers 5 saves it inside the processor's config. It is empty if the folder has none."""
    alone, processor = (read_optional_json(folder / name) for name in PREPROCESSOR_FILES)
    config = msgspec.convert(processor.get("image_processor", alone), dict[str, Any])
    return {key: value for key, value in config.items() if value is not None}


def find_vision_tensors(folder: Path, spec: ModelSpec) -> Checkpoint:
    """transformers checks their names and shapes, in the worker."""
    tensors = _vision_tensors(index_weights(folder, spec)) if spec.vision else []
    return {VISION + tensor.name: StoredTensor(tensor.shape, tensor) for tensor in tensors}


def _vision_tensors(index: TensorIndex) -> list[TensorInfo]:
    return [tensor for tensor in index.tensors.values() if IN_THE_ENCODER.search(tensor.name)]
