"""Token embeddings that are sharded by vocabulary, and Gemma 4's per-layer embeddings."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, rms_norm

from backends.distributed.groups import GroupCoordinator
from backends.kernels.interface import LinearOps, Norm
from backends.layers.context import ForwardContext
from backends.layers.lora import LayerLora
from backends.layers.offload import HostTable
from backends.quantization.ggml import GgmlMatrix
from backends.quantization.packed import Matrix
from loaders.models.ffn import Activation


@dataclass(frozen=True)
class Embedding:
    table: Tensor | GgmlMatrix | HostTable  # the shard's rows
    dtype: torch.dtype
    first_token: int
    scale: float
    norm_eps: float | None = None  # set if an RMSNorm without a weight follows

    def forward(self, token_ids: Tensor, ops: LinearOps, tp_group: GroupCoordinator) -> Tensor:
        local_ids = token_ids - self.first_token
        clamped_ids = local_ids.clamp(0, self.table.shape[0] - 1)  # no id may trip a device-side assertion
        hidden = self._rows(clamped_ids, ops)
        if tp_group.size > 1:
            hidden.masked_fill_((clamped_ids != local_ids)[:, None], 0)
        if self.scale != 1:
            hidden *= self.scale
        if self.norm_eps:
            hidden = rms_norm(hidden, hidden.shape[1:], eps=self.norm_eps)
        return tp_group.all_reduce(hidden)

    def _rows(self, row_ids: Tensor, ops: LinearOps) -> Tensor:
        if isinstance(self.table, Tensor):
            return embedding(row_ids, self.table).to(self.dtype)
        if isinstance(self.table, GgmlMatrix):
            return ops.embedding(row_ids, self.table, self.dtype)
        if isinstance(rows := self.table.rows(row_ids), Tensor):
            return rows.to(self.dtype)
        return ops.embedding(torch.arange(len(row_ids), device=row_ids.device), rows, self.dtype)


@dataclass(frozen=True)
class PerLayerInputs:
    """Computes a small input for each layer of the stage, from a second table and the token's embedding."""

    embedding: Embedding  # [vocab, layers * size]
    projection: Matrix  # [layers * size, hidden]
    norm: Norm  # [size]

    def forward(self, token_embeddings: Tensor, context: ForwardContext) -> Tensor:
        """Returns [tokens, layers, size]."""
        (num_tokens, hidden_size), size = token_embeddings.shape, len(self.norm.weight)
        projected = context.ops.linear(token_embeddings, self.projection).mul_(hidden_size**-0.5)
        inputs = context.kernels.add_and_norm(projected.view(-1, size), None, self.norm)
        del projected
        token_ids = context.batch.device.token_ids
        if context.images:
            token_ids = context.images.per_layer_token_ids(token_ids)
        inputs += self.embedding.forward(token_ids, context.ops, context.tp_group).view(-1, size)
        return inputs.mul_(2**-0.5).view(num_tokens, -1, size)


@dataclass(frozen=True)
class PerLayerGate:
    """A layer's last sublayer: a narrow gated MLP whose "up" half is the layer's own input."""

    gate_proj: Matrix  # [size, hidden]
    down_proj: Matrix  # [hidden, size]
    norm: Norm
    activation: Activation

    def forward(
        self, hidden: Tensor, layer_input: Tensor, context: ForwardContext, lora: LayerLora
    ) -> Tensor:
        kernels, ops = context.kernels, context.ops
        gate = lora.add("per_layer_gate", hidden, ops.linear(hidden, self.gate_proj))
        gated = kernels.act_and_mul(torch.cat([gate, layer_input], dim=1), self.activation)
        output = lora.add("per_layer_proj", gated, ops.linear(gated, self.down_proj))
        return kernels.add_and_norm(output, None, self.norm)
