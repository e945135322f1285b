"""Finds an adapter whose training diverged, before running workers give up their old ones for it."""

import numpy as np

from loaders.checkpoint.files import read_floats
from loaders.errors import ModelFolderError
from loaders.model.adapter import Adapter


def require_finite_values(adapter: Adapter) -> None:
    """Reads the whole adapter, one matrix at a time."""
    for place in (place for pair in adapter.pairs for place in (pair.down, pair.up)):
        if not np.isfinite(read_floats(place)).all():
            raise ModelFolderError(
                f"{place.path} holds values that are not finite, in {place.name}. "
                "Use an earlier checkpoint of its training, or download it again."
            )
