"""Gated DeltaNet and Mamba2: linear attention, whose cache is a recurrent state of fixed size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from backends.kernels.interface import DeltaNetParams, LinearInput, LinearOps, Mamba2Params, RecurrentCache
from backends.layers.cache import LayerCache
from backends.layers.context import ForwardContext
from backends.layers.lora import LayerLora
from backends.quantization.packed import Matrix


@dataclass(frozen=True)
class LinearAttention:
    in_proj: Matrix  # the queries, keys, values, output gates, and the inputs of the rule
    out_proj: Matrix  # [hidden, value heads * value_dim]
    params: DeltaNetParams | Mamba2Params
    # Set if out_proj's columns swap the first two of these: key heads, value heads of each, and channels.
    swapped_heads: tuple[int, int, int] | None = None

    def forward(
        self, hidden: LinearInput, cache: LayerCache, context: ForwardContext, lora: LayerLora
    ) -> Tensor:
        """Returns [tokens, value heads * value_dim], the input of `project_output`."""
        assert isinstance(cache, RecurrentCache)
        projected = lora.add("in_proj", hidden, context.ops.linear(hidden, self.in_proj))
        if isinstance(self.params, Mamba2Params):
            return context.kernels.mamba2(projected, self.params, cache, context.batch)
        return context.kernels.gated_delta_net(projected, self.params, cache, context.batch)

    def project_output(self, mixed: Tensor, ops: LinearOps, lora: LayerLora) -> Tensor:
        inputs = mixed
        if self.swapped_heads:
            inputs = torch.unflatten(mixed, 1, (-1, *self.swapped_heads)).transpose(2, 3).flatten(1)
        return lora.add("out_proj", mixed, ops.linear(inputs, self.out_proj))
