"""A shard's weights: which tensors each layer needs, and which ranges of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from backends.kernels.interface import Norm
from backends.matrices.reader import Matrix, MatrixReader
from backends.model.balance import BalancedLayer, balance_layer
from loaders.model import tensors
from loaders.model.architecture import Architecture
from loaders.model.tensors import MatrixSlice, layer_tensor, matrix_slice
from loaders.model.weight_format import Role
from loaders.planning.plan import Shard, Span


@dataclass(frozen=True, kw_only=True)
class LayerWeights:
    attention_input: Norm
    query_key_value: Matrix  # [(heads + 2 * kv_heads) * head_size, hidden]
    query_key_value_bias: Tensor | None
    head_norm: Norm | None
    attention_output: Matrix  # [hidden, heads * head_size]
    attention_output_bias: Tensor | None  # on one shard of the layer, since their results are summed
    attention_result: Norm | None = None
    mlp_input: Norm | None = None
    router: Tensor | None  # [experts, hidden]; with it, the next two are a matrix for each expert
    gate_up: Matrix  # [2 * channels, hidden]
    down: Matrix  # [hidden, channels]
    mlp_result: Norm | None = None


@dataclass(frozen=True)
class Weights:
    dtype: torch.dtype
    device: torch.device
    embedding: Tensor | None  # on the first stage
    layers: list[LayerWeights]
    final_norm: Norm | None  # these two on the last
    head: Tensor | None

    def matrices(self) -> Iterator[Matrix]:
        """The matrices that a step multiplies by, in the order that it does."""
        for layer in self.layers:
            yield from (layer.query_key_value, layer.attention_output, layer.gate_up, layer.down)
        if self.head is not None:
            yield self.head


@dataclass(frozen=True)
class WeightReader:
    architecture: Architecture
    shard: Shard
    matrices: MatrixReader

    def read_shard(self) -> Weights:
        architecture, shard = self.architecture, self.shard
        embedding = final_norm = head = None
        if shard.layers.start == 0:
            embedding = self._table(tensors.EMBEDDING, shard.vocabulary)
        layers = [
            self.for_layer(layer)._layer(layer) for layer in range(shard.layers.start, shard.layers.stop)
        ]
        if shard.layers.stop == architecture.layers:
            final_norm = self._norm(self.matrices.stored.whole(tensors.FINAL_NORM))
            if architecture.tied_embeddings and embedding is not None:
                head = embedding
            else:
                head = self._table(
                    tensors.EMBEDDING if architecture.tied_embeddings else tensors.HEAD, shard.vocabulary
                )
        return Weights(self.matrices.dtype, self.matrices.stored.device, embedding, layers, final_norm, head)

    def for_layer(self, layer: int) -> "WeightReader":
        weight_format = self.architecture.weight_format
        if not (weight_format and weight_format.kind == "int4" and weight_format.stored_as == "floats"):
            return self
        balanced = balance_layer(self.matrices.stored, self.architecture, layer)
        return replace(self, matrices=replace(self.matrices, stored=balanced))

    def _layer(self, layer: int) -> LayerWeights:
        architecture, stored = self.architecture, self.matrices.stored
        divisors = stored.norm_divisors if isinstance(stored, BalancedLayer) else {}
        output_bias = architecture.attention_output_bias and self.shard.heads.start == 0
        router = None
        if architecture.experts:
            router = self._table(
                tensors.router_tensor(architecture, layer), Span(0, architecture.experts.count)
            )
        return LayerWeights(
            query_key_value=self._matrix(layer, "query_key_value"),
            query_key_value_bias=self._bias(layer, "query_key_value")
            if architecture.query_key_value_bias
            else None,
            head_norm=self._head_norm(layer) if architecture.head_norm else None,
            attention_output=self._matrix(layer, "attention_output"),
            attention_output_bias=self._bias(layer, "attention_output") if output_bias else None,
            router=router,
            gate_up=self._matrix(layer, "gate_up"),
            down=self._matrix(layer, "down"),
            **{
                place: self._norm(stored.whole(layer_tensor(layer, part)), divisors.get(place, 1.0))
                for place, part in tensors.norm_parts(architecture).items()
            },
        )

    def _matrix(self, layer: int, role: Role) -> Matrix:
        architecture, weight_format = self.architecture, self.architecture.weight_format
        if weight_format and (layer, role) in weight_format.dense:
            weight_format = None
        copies = range(tensors.copies_of(architecture, role))
        slices = [matrix_slice(architecture, self.shard, layer, role, expert) for expert in copies]
        if architecture.experts and role in ("gate_up", "down"):
            return self.matrices.experts(slices, weight_format)
        return self.matrices.matrix(slices[0], weight_format)

    def _table(self, name: str, rows: Span) -> Tensor:
        table = self.matrices.matrix(
            MatrixSlice([(name, rows)], Span(0, self.architecture.hidden_size)), None
        )
        assert isinstance(table, Tensor)
        return table

    def _bias(self, layer: int, role: Role) -> Tensor:
        parts = matrix_slice(self.architecture, self.shard, layer, role).parts
        whole = self.matrices.stored.whole
        bias = torch.cat([whole(tensors.bias_of(name))[rows.start : rows.stop] for name, rows in parts])
        return self._counted(bias.to(self.matrices.dtype))

    def _head_norm(self, layer: int) -> Norm:
        def rows(part: str, all_heads: int, own: Span) -> Tensor:
            weight = self.matrices.stored.whole(layer_tensor(layer, f"self_attn.{part}"))
            return weight.expand(all_heads, -1)[own.start : own.stop]

        queries = rows("q_norm", self.architecture.heads, self.shard.heads)
        return self._norm(
            torch.cat([queries, rows("k_norm", self.architecture.kv_heads, self.shard.kv_heads)])
        )

    def _norm(self, stored: Tensor, divisor: Tensor | float = 1.0) -> Norm:
        kind = self.architecture.family.norm
        weight = (stored.float() + (kind == "rms_plus_one")) / divisor
        return Norm(self._counted(weight), self.architecture.norm_epsilon, centered=kind == "layer")

    def _counted(self, tensor: Tensor) -> Tensor:
        self.matrices.on_bytes(tensor.nbytes)
        return tensor
