"""Finds and checks the tensors of models and LoRA adapters. Runs in the API process, before any worker."""

from loaders.checkpoint.finder import find_checkpoint
from loaders.models.tensor_info import Checkpoint

__all__ = ["Checkpoint", "find_checkpoint"]
