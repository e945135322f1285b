"""The residual stream, which each sublayer reads through a norm and then adds its output to."""

from typing import NamedTuple

from torch import Tensor

from backends.kernels.interface import Kernels, LaneUpdate, LinearInput, LinearOps, Norm
from backends.kernels.residual_lanes import add_to_lanes
from backends.layers.lora import LayerLora
from backends.quantization.packed import Matrix


class LaneNorm(NamedTuple):
    """Takes the place of a norm in a stream with lanes. It normalizes each, and returns their gated mean."""

    norm: Norm
    down: Matrix  # [rank, lanes * hidden], and then a row for each lane that weighs the sublayer's output
    up: Tensor  # [lanes * hidden, rank]
    num_lanes: int


class ResidualStream:
    """It changes `hidden` in place. An update is added by the next read, which saves a pass over both."""

    def __init__(self, hidden: Tensor, kernels: Kernels, ops: LinearOps) -> None:
        self._hidden, self._kernels, self._ops = hidden, kernels, ops
        self._update: Tensor | None = None
        self._lane_logits: Tensor | None = None  # of the next update's weights, if there are lanes

    def read(self, norm: Norm | LaneNorm) -> Tensor:
        """Returns a sublayer's input."""
        if isinstance(norm, Norm):
            return self._kernels.add_and_norm(self._hidden, self._take_update(), norm)
        lanes, rank = self._hidden.view(len(self._hidden), norm.num_lanes, -1), norm.up.shape[1]
        normed = self._kernels.add_and_norm_lanes(lanes, self._take_lane_update(), norm.norm)
        projected = self._ops.linear(normed.flatten(1), norm.down)
        self._lane_logits = projected[:, rank : rank + norm.num_lanes]
        return self._kernels.mix_lanes(normed, projected[:, :rank], norm.up)

    def read_for(self, norm: Norm | LaneNorm, reader: Matrix | None, lora: LayerLora) -> LinearInput:
        """Quantizes the input too if only `reader` takes it, in FP8. LoRA adapters take it unquantized."""
        is_fp8 = reader is not None and self._ops.quantizes_inputs(len(self._hidden), reader)
        if is_fp8 and isinstance(norm, Norm) and not lora.matrices:
            return self._kernels.add_and_norm_fp8(self._hidden, self._take_update(), norm)
        return self.read(norm)

    def add(self, update: Tensor) -> None:
        assert self._update is None
        self._update = update

    def total(self) -> Tensor:
        """Returns the stream with all updates added. The caller may change it in place."""
        if to_lanes := self._take_lane_update():
            add_to_lanes(self._hidden.view(*to_lanes.logits.shape, -1), to_lanes)
        elif (update := self._take_update()) is not None:
            self._hidden += update
        return self._hidden

    def keep(self, tokens: Tensor) -> None:
        """Goes on with a copy of these tokens."""
        self._hidden = self.total()[tokens]
        if self._lane_logits is not None:
            self._lane_logits = self._lane_logits[tokens]

    def _take_update(self) -> Tensor | None:
        update, self._update = self._update, None
        return update

    def _take_lane_update(self) -> LaneUpdate | None:
        if self._lane_logits is None or (update := self._take_update()) is None:
            return None
        return LaneUpdate(update, self._lane_logits)
