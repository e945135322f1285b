"""A packed step, on the device."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.protocol.packed_step import PackedStep, StepInputs, input_slices


@dataclass(frozen=True)
class Batch:
    step: PackedStep
    device: StepInputs[Tensor]

    @classmethod
    def view(cls, step: PackedStep, buffer: Tensor) -> "Batch":
        return cls(
            step, StepInputs(*(buffer[place] for place in input_slices(step.num_tokens, step.num_seqs)))
        )

    @cached_property
    def host(self) -> StepInputs[NDArray[numpy.int32]]:
        data = numpy.frombuffer(self.step.data, numpy.int32)
        return StepInputs(*(data[place] for place in input_slices(self.step.num_tokens, self.step.num_seqs)))


def pinned_copy(values: NDArray[Any], device: torch.device) -> Tensor:
    """A host copy from which a transfer to `device` does not wait for the work that is queued there."""
    tensor = torch.from_numpy(values.copy())
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return pinned_copy(values, device).to(device, non_blocking=True)
