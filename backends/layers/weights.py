"""Builds a shard's layers and LoRA adapters from its slices of the checkpoint's tensors."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from backends.kernels.interface import AttentionParams, Norm
from backends.layers.attention import Attention, hadamard_matrix
from backends.layers.decoder import DecoderLayer, Weights
from backends.layers.lora import LoraStack, stack_loras
from backends.layers.mlp import MLP, MoE
from backends.protocol.lora_ids import lora_id_table
from backends.quantization.loader import MatrixLoader
from backends.quantization.packed import Matrix
from backends.quantization.quantize import EqualizedLayer, equalize_layer
from loaders.models import tensors
from loaders.models.lora import LoraAdapter
from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.models.tensors import MatrixSlice, layer_tensor, matrix_slice
from loaders.models.weight_format import Role


@dataclass(frozen=True)
class WeightLoader:
    spec: ModelSpec
    shard: Shard
    matrices: MatrixLoader

    def load_shard(self) -> Weights:
        spec, shard, dtype, reader = self.spec, self.shard, self.matrices.dtype, self.matrices.reader
        embed_tokens = norm = lm_head = hadamard = None
        if shard.layers.start == 0:
            embed_tokens = self._dense(tensors.EMBEDDING, shard.vocab)
        if spec.cache_format != "FP16":
            hadamard = hadamard_matrix(spec.head_dim).to(reader.device, dtype)
        layers = [
            self.for_layer(index)._layer(index, hadamard)
            for index in range(shard.layers.start, shard.layers.stop)
        ]
        if shard.layers.stop == spec.num_layers:
            norm, tied = self._norm(reader.read(tensors.FINAL_NORM)), spec.tie_word_embeddings
            if tied and embed_tokens is not None:
                lm_head = embed_tokens
            else:
                lm_head = self._dense(tensors.EMBEDDING if tied else tensors.LM_HEAD, shard.vocab)
        return Weights(dtype, reader.device, embed_tokens, layers, norm, lm_head)

    def for_layer(self, layer: int) -> "WeightLoader":
        """A layer that is quantized to 4 bits while loading is read through `EqualizedLayer`."""
        weight_format = self.spec.weight_format
        if not (weight_format and weight_format.kind == "int4" and weight_format.stored_as == "floats"):
            return self
        reader = equalize_layer(self.matrices.reader, self.spec, layer)
        return replace(self, matrices=replace(self.matrices, reader=reader))

    def _layer(self, layer: int, hadamard: Tensor | None) -> DecoderLayer:
        reader = self.matrices.reader
        divisors = reader.norm_divisors if isinstance(reader, EqualizedLayer) else {}
        norms = {
            field: self._norm(reader.read(layer_tensor(layer, module)), divisors.get(field, 1.0))
            for field, module in tensors.norm_modules(self.spec).items()
        }
        return DecoderLayer(self_attn=self._attention(layer, hadamard), mlp=self._mlp(layer), **norms)

    def _attention(self, layer: int, hadamard: Tensor | None) -> Attention:
        spec, heads = self.spec, self.shard.heads
        scale = (spec.query_pre_attn_scalar or spec.head_dim) ** -0.5
        window = spec.sliding_window if layer in spec.sliding_layers else 0
        return Attention(
            qkv_proj=self._matrix(layer, "qkv_proj"),
            qkv_bias=self._bias(layer, "qkv_proj") if spec.qkv_bias else None,
            qk_norm=self._qk_norm(layer) if spec.qk_norm else None,
            o_proj=self._matrix(layer, "o_proj"),
            o_bias=self._bias(layer, "o_proj") if spec.o_proj_bias and heads.start == 0 else None,
            num_heads=heads.size,
            head_dim=spec.head_dim,
            params=AttentionParams(scale, window, spec.attn_logit_softcapping),
            hadamard=hadamard,
        )

    def _mlp(self, layer: int) -> MLP | MoE:
        spec, gate_up, down = self.spec, self._matrix(layer, "gate_up_proj"), self._matrix(layer, "down_proj")
        if not spec.experts:
            return MLP(gate_up, down, spec.hidden_act)
        router = self._dense(tensors.router_tensor(spec, layer), Span(0, spec.experts.num_experts))
        return MoE(gate_up, down, spec.hidden_act, router, spec.experts)

    def _matrix(self, layer: int, role: Role) -> Matrix:
        spec, weight_format = self.spec, self.spec.weight_format
        if weight_format and (layer, role) in weight_format.dense:
            weight_format = None
        experts = range(tensors.num_matrices(spec, role))
        slices = [matrix_slice(spec, self.shard, layer, role, expert) for expert in experts]
        if spec.experts and role in ("gate_up_proj", "down_proj"):
            return self.matrices.experts(slices, weight_format)
        return self.matrices.matrix(slices[0], weight_format)

    def _dense(self, name: str, rows: Span) -> Tensor:
        return self.matrices.dense([MatrixSlice([(name, rows)], Span(0, self.spec.hidden_size))])[0]

    def _bias(self, layer: int, role: Role) -> Tensor:
        parts, read = matrix_slice(self.spec, self.shard, layer, role).parts, self.matrices.reader.read
        bias = torch.cat([read(tensors.bias_of(name))[rows.start : rows.stop] for name, rows in parts])
        return self._report_bytes(bias.to(self.matrices.dtype))

    def _qk_norm(self, layer: int) -> Norm:
        def per_head(module: str, num_heads: int, heads: Span) -> Tensor:
            weight = self.matrices.reader.read(layer_tensor(layer, f"self_attn.{module}"))
            return weight.expand(num_heads, -1)[heads.start : heads.stop]

        q_norm = per_head("q_norm", self.spec.num_heads, self.shard.heads)
        k_norm = per_head("k_norm", self.spec.num_kv_heads, self.shard.kv_heads)
        return self._norm(torch.cat([q_norm, k_norm]))

    def _norm(self, stored: Tensor, divisor: Tensor | float = 1.0) -> Norm:
        kind = self.spec.family.norm
        weight = (stored.float() + (kind == "rms_plus_one")) / divisor
        return Norm(self._report_bytes(weight), self.spec.norm_eps, centered=kind == "layer")

    def _report_bytes(self, tensor: Tensor) -> Tensor:
        self.matrices.on_bytes(tensor.nbytes)
        return tensor


def load_loras(adapters: tuple[LoraAdapter, ...], loader: WeightLoader) -> LoraStack | None:
    if not adapters:
        return None
    pairs = defaultdict(list)
    for index, adapter in enumerate(adapters):
        for pair in adapter.pairs:
            pairs[pair.target].append((index, adapter.scaling, pair))
    layers = []
    for layer in range(loader.shard.layers.start, loader.shard.layers.stop):
        matrices = loader.for_layer(layer).matrices
        stacked = {
            role: stack_loras(matrix_slice(loader.spec, loader.shard, layer, role), pairs, matrices)
            for role in tensors.ROLES
        }
        layers.append({role: lora for role, lora in stacked.items() if lora})
    return LoraStack(layers, ~torch.tensor(lora_id_table(adapters), device=loader.matrices.reader.device))
