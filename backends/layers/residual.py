"""The residual stream, which each sublayer reads through a norm and then adds its output to."""

from torch import Tensor

from backends.kernels.interface import Kernels, LinearInput, LinearOps, Norm
from backends.layers.lora import LayerLora
from backends.quantization.packed import Matrix


class ResidualStream:
    """It changes `hidden` in place. An update is added by the next read, which saves a pass over both."""

    def __init__(self, hidden: Tensor, kernels: Kernels, ops: LinearOps) -> None:
        self._hidden, self._kernels, self._ops = hidden, kernels, ops
        self._update: Tensor | None = None

    def read(self, norm: Norm, reader: Matrix | None, lora: LayerLora) -> LinearInput:
        """Returns a sublayer's input, quantized if it is only read by `reader` in an FP8 product.

        LoRA adapters read it unquantized.
        """
        update, self._update = self._update, None
        if reader is not None and not lora.matrices and self._ops.quantizes_inputs(len(self._hidden), reader):
            return self._kernels.add_and_norm_fp8(self._hidden, update, norm)
        return self._kernels.add_and_norm(self._hidden, update, norm)

    def add(self, update: Tensor) -> None:
        assert self._update is None
        self._update = update

    def total(self) -> Tensor:
        """Returns the stream with all updates added. The caller may change it in place."""
        if self._update is not None:
            self._hidden += self._update
            self._update = None
        return self._hidden

    def keep(self, tokens: Tensor) -> None:
        """Goes on with a copy of these tokens."""
        self._hidden = self.total()[tokens]
