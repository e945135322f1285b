"""Finds a model's tensors in its folder and checks them, before any device is used."""

from loaders.checkpoint.finder import find_checkpoint
from loaders.models.tensor_info import Checkpoint

__all__ = ["Checkpoint", "find_checkpoint"]
