"""Finds an adapter whose training diverged, before running workers give up their old ones for it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from loaders.errors import ModelFolderError
from loaders.json_file import unreadable_error
from loaders.model.adapter import Adapter
from loaders.model.place import Place

# All of them are set in an infinity or a NaN. numpy has no bfloat16, so bits are compared.
_EXPONENT_BITS = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F80_0000}


def require_finite_values(adapter: Adapter) -> None:
    """Reads the whole adapter, one matrix at a time."""
    for place in (place for pair in adapter.pairs for place in (pair.down, pair.up)):
        exponent = _EXPONENT_BITS[place.element_type]
        if (_read_bits(place) & exponent == exponent).any():
            raise ModelFolderError(
                f"{place.path} holds values that are not finite, in {place.name}. "
                "Use an earlier checkpoint of its training, or download it again."
            )


def _read_bits(place: Place) -> NDArray[np.unsignedinteger]:
    path, size = Path(place.path), place.element_bytes
    try:
        with path.open("rb") as file:
            file.seek(place.offset_bytes)
            content = file.read(place.extent_bytes)
    except OSError as error:
        raise unreadable_error(path, error, "Load the adapter again.") from None
    if len(content) < place.extent_bytes:
        raise ModelFolderError(f"{path} is being written. Load the adapter again once it is complete.")
    return np.ndarray(place.shape, f"<u{size}", content, strides=[size * stride for stride in place.strides])
