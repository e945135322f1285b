"""A shard's weights: which tensors each layer needs, and which ranges of them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from backends.kernels.interface import Norm
from backends.layers.lora import Adapters, _stack
from backends.protocol.lora_ids import lora_id_table
from backends.quantization.loader import Matrix, MatrixLoader
from backends.quantization.quantize import BalancedLayer, balance_layer
from loaders.models import tensors
from loaders.models.lora import LoraAdapter
from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.models.tensors import ROLES, MatrixSlice, layer_tensor, matrix_slice
from loaders.models.weight_format import Role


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
class WeightLoader:
    spec: ModelSpec
    shard: Shard
    matrices: MatrixLoader

    def load_shard(self) -> Weights:
        spec, shard = self.spec, self.shard
        embedding = final_norm = head = None
        if shard.layers.start == 0:
            embedding = self._table(tensors.EMBEDDING, shard.vocab)
        layers = [
            self.for_layer(layer)._layer(layer) for layer in range(shard.layers.start, shard.layers.stop)
        ]
        if shard.layers.stop == spec.num_layers:
            final_norm = self._norm(self.matrices.stored.read(tensors.FINAL_NORM))
            if spec.tie_word_embeddings and embedding is not None:
                head = embedding
            else:
                head = self._table(
                    tensors.EMBEDDING if spec.tie_word_embeddings else tensors.LM_HEAD, shard.vocab
                )
        return Weights(self.matrices.dtype, self.matrices.stored.device, embedding, layers, final_norm, head)

    def for_layer(self, layer: int) -> "WeightLoader":
        weight_format = self.spec.weight_format
        if not (weight_format and weight_format.kind == "int4" and weight_format.stored_as == "floats"):
            return self
        balanced = balance_layer(self.matrices.stored, self.spec, layer)
        return replace(self, matrices=replace(self.matrices, stored=balanced))

    def _layer(self, layer: int) -> LayerWeights:
        spec, stored = self.spec, self.matrices.stored
        divisors = stored.norm_divisors if isinstance(stored, BalancedLayer) else {}
        output_bias = spec.o_proj_bias and self.shard.heads.start == 0
        router = None
        if spec.experts:
            router = self._table(tensors.router_tensor(spec, layer), Span(0, spec.experts.num_experts))
        return LayerWeights(
            query_key_value=self._matrix(layer, "qkv_proj"),
            query_key_value_bias=self._bias(layer, "qkv_proj") if spec.qkv_bias else None,
            head_norm=self._head_norm(layer) if spec.qk_norm else None,
            attention_output=self._matrix(layer, "o_proj"),
            attention_output_bias=self._bias(layer, "o_proj") if output_bias else None,
            router=router,
            gate_up=self._matrix(layer, "gate_up_proj"),
            down=self._matrix(layer, "down_proj"),
            **{
                place: self._norm(stored.read(layer_tensor(layer, part)), divisors.get(place, 1.0))
                for place, part in tensors.norm_modules(spec).items()
            },
        )

    def _matrix(self, layer: int, role: Role) -> Matrix:
        spec, weight_format = self.spec, self.spec.weight_format
        if weight_format and (layer, role) in weight_format.dense:
            weight_format = None
        copies = range(tensors.num_matrices(spec, role))
        slices = [matrix_slice(spec, self.shard, layer, role, expert) for expert in copies]
        if spec.experts and role in ("gate_up_proj", "down_proj"):
            return self.matrices.experts(slices, weight_format)
        return self.matrices.matrix(slices[0], weight_format)

    def _table(self, name: str, rows: Span) -> Tensor:
        table = self.matrices.matrix(MatrixSlice([(name, rows)], Span(0, self.spec.hidden_size)), None)
        assert isinstance(table, Tensor)
        return table

    def _bias(self, layer: int, role: Role) -> Tensor:
        parts = matrix_slice(self.spec, self.shard, layer, role).parts
        whole = self.matrices.stored.read
        bias = torch.cat([whole(tensors.bias_of(name))[rows.start : rows.stop] for name, rows in parts])
        return self._counted(bias.to(self.matrices.dtype))

    def _head_norm(self, layer: int) -> Norm:
        def rows(part: str, all_heads: int, own: Span) -> Tensor:
            weight = self.matrices.stored.read(layer_tensor(layer, f"self_attn.{part}"))
            return weight.expand(all_heads, -1)[own.start : own.stop]

        queries = rows("q_norm", self.spec.num_heads, self.shard.heads)
        return self._norm(torch.cat([queries, rows("k_norm", self.spec.num_kv_heads, self.shard.kv_heads)]))

    def _norm(self, stored: Tensor, divisor: Tensor | float = 1.0) -> Norm:
        kind = self.spec.family.norm
        weight = (stored.float() + (kind == "rms_plus_one")) / divisor
        return Norm(self._counted(weight), self.spec.norm_eps, centered=kind == "layer")

    def _counted(self, tensor: Tensor) -> Tensor:
        self.matrices.on_bytes(tensor.nbytes)
        return tensor


def load_loras(adapters: tuple[LoraAdapter, ...], reader: WeightLoader) -> Adapters | None:
    if not adapters:
        return None
    pairs = defaultdict(list)
    for place, adapter in enumerate(adapters):
        for pair in adapter.pairs:
            pairs[pair.target].append((place, adapter.scaling, pair))
    layers = []
    for layer in range(reader.shard.layers.start, reader.shard.layers.stop):
        stored = reader.for_layer(layer).matrices.stored
        slices = {role: matrix_slice(reader.spec, reader.shard, layer, role) for role in ROLES}
        stacked = {
            role: _stack(wanted, pairs, stored, reader.matrices.dtype) for role, wanted in slices.items()
        }
        layers.append({role: matrix for role, matrix in stacked.items() if matrix})
    return Adapters(layers, ~torch.tensor(lora_id_table(adapters), device=reader.matrices.stored.device))
