"""A packed step, on the device."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.model.layout import PackedStep, Sections, section_slices


@dataclass(frozen=True)
class Batch:
    step: PackedStep
    device: Sections[Tensor]

    @classmethod
    def view(cls, step: PackedStep, buffer: Tensor) -> "Batch":
        return cls(step, Sections(*(buffer[place] for place in section_slices(step.rows, step.sequences))))

    @cached_property
    def host(self) -> Sections[NDArray[numpy.int32]]:
        data = numpy.frombuffer(self.step.data, numpy.int32)
        return Sections(*(data[place] for place in section_slices(self.step.rows, self.step.sequences)))


def staged(values: NDArray[Any], device: torch.device) -> Tensor:
    """A host copy from which a transfer to `device` does not wait for the work that is queued there."""
    tensor = torch.from_numpy(values.copy())
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)
