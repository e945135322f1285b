"""Views of a packed step's inputs, on the device and on the host."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.protocol.packed_step import PackedStep, StepInputs, T, input_slices


@dataclass(frozen=True)
class Batch:
    step: PackedStep
    device: StepInputs[Tensor]
    in_window_pool: bool = False
    _derived: dict[object, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def view(cls, step: PackedStep, buffer: Tensor) -> "Batch":
        slices = input_slices(step.num_tokens, step.num_seqs)
        return cls(step, StepInputs(*(buffer[part] for part in slices)))

    @cached_property
    def host(self) -> StepInputs[NDArray[numpy.int32]]:
        data = numpy.frombuffer(self.step.data, numpy.int32)
        inputs = StepInputs(*(data[part] for part in input_slices(self.step.num_tokens, self.step.num_seqs)))
        return _in_window_pool(inputs) if self.in_window_pool else inputs

    @cached_property
    def windowed(self) -> "Batch":
        """The same step, with the slots and block tables of the sliding-window pool."""
        return Batch(self.step, _in_window_pool(self.device), in_window_pool=True)

    def derive(self, build: Callable[["Batch"], T]) -> T:
        """Returns `build(self)`, which is computed once for all the layers of the step."""
        if build not in self._derived:
            self._derived[build] = build(self)
        derived: T = self._derived[build]
        return derived


def _in_window_pool(inputs: StepInputs[T]) -> StepInputs[T]:
    return inputs._replace(
        slot_mapping=inputs.window_slot_mapping, block_table_starts=inputs.window_table_starts
    )


def pinned_copy(values: NDArray[Any], device: torch.device) -> Tensor:
    """A transfer from pinned memory does not wait for the work that is queued on the GPU."""
    tensor = torch.from_numpy(values.copy())
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return pinned_copy(values, device).to(device, non_blocking=True)
