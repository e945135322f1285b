"""Finds out from the weights which LM head a model has, since config.json may be wrong about it."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from loaders.checkpoint.files import read_floats
from loaders.checkpoint.finder import choose_files, stored_values
from loaders.errors import ModelFolderError
from loaders.model.architecture import Architecture
from loaders.model.place import FLOAT_TYPES, Place
from loaders.model.tensors import EMBEDDING, HEAD

_COMPARED_ROWS = 256


def with_stored_head(folder: Path, architecture: Architecture, class_names: object) -> Architecture:
    """`class_names` is what config.json has under `architectures`."""
    try:
        catalog = choose_files(folder, architecture)
    except ModelFolderError:
        return architecture  # A plan needs no weights, and a load reports what is wrong with them.
    embedding, head = (stored_values(catalog, architecture, name) for name in (EMBEDDING, HEAD))
    if architecture.tied_embeddings and embedding and head and not _are_equal(embedding, head):
        return replace(architecture, tied_embeddings=False, untied_by_checkpoint=True)
    # A causal LM's last shard often holds only the head, so its absence alone does not make a bare decoder.
    saved_bare = catalog.prefix.split(".")[-2:] != ["model", ""] or _names_base_model(class_names)
    if saved_bare and embedding and not (head or architecture.tied_embeddings or catalog.damage):
        return replace(architecture, tied_embeddings=True, has_head=False)
    return architecture


def _names_base_model(class_names: object) -> bool:
    return isinstance(class_names, list) and any(str(name).endswith("Model") for name in class_names)


@lru_cache(maxsize=64)  # Every reload asks again. A Place includes its file's size and mtime.
def _are_equal(first: Place, second: Place) -> bool:
    """Compares every value, because a fine-tune may have changed only the rows of a few added tokens."""
    if replace(first, name=second.name) == second:  # torch.save stores tied tensors once
        return True
    is_comparable = first.shape == second.shape and len(first.shape) == 2
    if not is_comparable or not {first.element_type, second.element_type} <= set(FLOAT_TYPES):
        return False
    rows = first.shape[0]
    for start in range(0, rows, _COMPARED_ROWS):
        stop = min(start + _COMPARED_ROWS, rows)
        ours, theirs = (read_floats(place.cut(0, start, stop)) for place in (first, second))
        if not np.array_equal(ours, theirs):
            return False
    return True
