"""Builds a shard's layers and LoRA adapters from the weights that its `ModelSpec` states."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TypeVar

import torch
from torch import Tensor

from backends.kernels.interface import (
    AttentionParams,
    DeltaNetParams,
    Experts,
    ExpertWeights,
    Mamba2Params,
    NgramHash,
    NgramParams,
    Norm,
)
from backends.kernels.offload import OffloadOps, choose_offload_ops
from backends.layers.attention import Attention, hadamard_matrix, qk_norm_shares
from backends.layers.decoder import DecoderLayer, MtpHead, Weights
from backends.layers.embedding import Embedding, PerLayerGate, PerLayerInputs
from backends.layers.linear_attention import LinearAttention
from backends.layers.lora import LoraStack, stack_loras
from backends.layers.mla import MLA
from backends.layers.mlp import MLP, LatentMoE, MoE, ParallelMoE, RoutedExperts
from backends.layers.ngram_embedding import NgramEmbedding
from backends.layers.offload import ExpertCache, HostExperts, HostTable
from backends.layers.residual import LaneNorm
from backends.layers.rope import RotaryEmbedding
from backends.layers.sparse_attention import SparseAttention
from backends.protocol.lora_ids import lora_id_table
from backends.quantization.ggml import GgmlMatrix
from backends.quantization.loader import MatrixLoader
from backends.quantization.packed import Matrix
from backends.quantization.quantize import EqualizedLayer, equalize_layer
from loaders.checkpoint.weight_files import read_floats
from loaders.models import ffn, mixers, weights
from loaders.models.lora import LoraAdapter
from loaders.models.ngram_embedding import ngram_table_role
from loaders.models.rope import NO_ROPE
from loaders.models.shard import Shard
from loaders.models.spec import MTP, LayerSpec, ModelSpec
from loaders.models.tensors import layer_prefix
from loaders.models.weight_format import Formats
from loaders.planner.plan import Offload

_TABLE_CHUNK_ELEMENTS = 2**23

T = TypeVar("T")


@dataclass
class _Loaded:
    """The weights of one statement on the device, by role."""

    matrices: dict[str, Matrix] = field(default_factory=dict)
    biases: dict[str, Tensor | None] = field(default_factory=dict)
    vectors: dict[str, Tensor] = field(default_factory=dict)
    norms: dict[str, Norm] = field(default_factory=dict)
    cached_experts: ExpertWeights | None = None  # They replace the experts' matrices and biases.
    ngram_table: Embedding | None = None

    def input_norm(self, role: str, hidden_size: int) -> Norm | LaneNorm | None:
        """Returns a norm that reads the residual stream."""
        if (up := self.matrices.get(f"{role}_up")) is None:
            return self.norms.get(role)
        assert isinstance(up, Tensor)
        return LaneNorm(self.norms[role], self.matrices[f"{role}_down"], up, len(up) // hidden_size)

    def under(self, prefix: str) -> "_Loaded":
        def select(by_role: dict[str, T]) -> dict[str, T]:
            return {
                role.removeprefix(prefix): each for role, each in by_role.items() if role.startswith(prefix)
            }

        return _Loaded(select(self.matrices), select(self.biases), select(self.vectors), select(self.norms))


class WeightLoader:
    def __init__(self, spec: ModelSpec, shard: Shard, matrices: MatrixLoader) -> None:
        self._spec = spec
        self._shard = shard
        self._matrices = matrices
        self._device = matrices.reader.device
        # Layers with equal arguments share these, so that a step computes each RoPE table once.
        self._rotary = cache(partial(RotaryEmbedding, device=self._device))
        self._hadamard = cache(lambda size: hadamard_matrix(size).to(matrices.reader.device, matrices.dtype))
        self._unweighted_norm = cache(
            lambda size: Norm(torch.ones(size, device=matrices.reader.device), spec.norm_eps)
        )

    def load_shard(self, offload: Offload | None = None, runs_triton: bool = False) -> Weights:
        spec, shard = self._spec, self._shard
        offload, ops = offload or Offload(), choose_offload_ops(runs_triton)
        stated = spec.outer_weights(shard)
        host_tables = {role: self._host_table(stated.pop(role), ops) for role in offload.tables}
        ngram_tables = {
            role: self._ngram_table(stated.pop(role), ops) for role in weights.host_tables(stated)
        }
        outer = self._load(stated, spec.formats, "", self._matrices)
        tables: dict[str, Matrix | HostTable] = {**outer.matrices, **host_tables}
        layers, expert_cache = self._load_layers(offload, ops, ngram_tables)
        lm_head = None
        if shard.layers.stop == spec.num_layers:
            lm_head = outer.matrices["embed_tokens" if spec.tie_word_embeddings else "lm_head"]
        scale = spec.hidden_size**0.5 if spec.family.scaled_embeddings else 1.0
        norm_eps = spec.norm_eps if spec.family.normalized_embeddings else None
        return Weights(
            dtype=self._matrices.dtype,
            device=self._device,
            embed_tokens=self._embedding(tables.get("embed_tokens"), scale, norm_eps),
            per_layer_inputs=self._per_layer_inputs(tables.get("per_layer_table"), outer),
            layers=layers,
            norm=outer.input_norm("norm", spec.hidden_size),
            lm_head=lm_head,
            mtp=self._mtp(spec.mtp, outer) if spec.mtp and lm_head is not None else None,
            expert_cache=expert_cache,
        )

    def load_loras(self, adapters: tuple[LoraAdapter, ...]) -> LoraStack | None:
        if not adapters:
            return None
        spec, shard, pairs, layers = self._spec, self._shard, defaultdict(list), []
        for index, adapter in enumerate(adapters):
            for pair in adapter.pairs:
                pairs[pair.target].append((index, adapter.scaling, pair))
        for layer in range(shard.layers.start, shard.layers.stop):
            loader = self._layer_loader(layer)
            stacked = {
                role: stack_loras(weight, layer_prefix(layer), pairs, loader)
                for role, weight in spec.layers[layer].weights(spec.hidden_size, shard).items()
                if isinstance(weight, weights.Linear)
            }
            layers.append({role: lora for role, lora in stacked.items() if lora})
        return LoraStack(layers, ~torch.tensor(lora_id_table(adapters), device=self._device))

    def _load_layers(
        self, offload: Offload, ops: OffloadOps, ngram_tables: Mapping[str, Embedding]
    ) -> tuple[list[DecoderLayer], ExpertCache | None]:
        """Offloaded experts pass through the device a layer at a time, in the room of their future cache."""
        spec, shard, loaded, hosted = self._spec, self._shard, {}, {}
        for index in range(shard.layers.start, shard.layers.stop):
            layer, loader = spec.layers[index], self._layer_loader(index)
            loaded[index] = own = self._load(
                layer.weights(spec.hidden_size, shard), layer.formats, layer_prefix(index), loader
            )
            own.ngram_table = ngram_tables.get(ngram_table_role(index))
            if index in offload.layers and 0 not in own.matrices["experts_down"].shape:
                assert isinstance(layer.ffn, ffn.MoE)
                hosted[index] = HostExperts.copy_of(self._take_experts(layer.ffn, own), self._device)
        cache = None
        if hosted:
            cache = ExpertCache(list(hosted.values()), offload.expert_slots, self._device, ops)
            for position, index in enumerate(hosted):
                loaded[index].cached_experts = cache.weights(position)
        return [self._layer(spec.layers[index], own) for index, own in loaded.items()], cache

    def _host_table(self, table: weights.Linear | weights.Vector, ops: OffloadOps) -> HostTable:
        assert isinstance(table, weights.Linear)
        (part,), chunk_rows = table.parts, _TABLE_CHUNK_ELEMENTS // table.columns.size
        loader = replace(self._matrices, dtype=torch.float8_e4m3fn) if table.fp8_rows else self._matrices

        def chunks() -> Iterator[Tensor | GgmlMatrix]:
            for rows in part.chunks(chunk_rows):
                own = table._replace(parts=(part._replace(rows=(rows,)),))
                chunk = loader.linear(own, self._spec.formats, "")
                assert isinstance(chunk, Tensor | GgmlMatrix)
                yield chunk

        return HostTable.copy_of(chunks(), part.num_rows, self._device, ops)

    def _ngram_table(self, table: weights.Linear | weights.Vector, ops: OffloadOps) -> Embedding:
        assert isinstance(table, weights.Linear)
        (part,), rows = table.parts, self._host_table(table, ops)
        scale = self._matrices.reader.checkpoint[f"{part.module}.weight"].global_scale
        return Embedding(
            rows, self._matrices.dtype, part.rows[0].start, read_floats(scale).item() if scale else 1
        )

    def _take_experts(self, moe: ffn.MoE, loaded: _Loaded) -> ExpertWeights:
        """Removes them from `loaded`, so that the result holds their only references."""
        matrices, biases = loaded.matrices, loaded.biases
        return ExpertWeights(
            matrices.pop("experts_gate_up"),
            matrices.pop("experts_down"),
            moe.num_experts,
            moe.held_experts(self._shard).start,
            biases.pop("experts_gate_up"),
            biases.pop("experts_down"),
        )

    def _layer_loader(self, index: int) -> MatrixLoader:
        """A layer that is quantized to 4 bits while loading is read through `EqualizedLayer`."""
        formats = (weight_format for _, weight_format in self._spec.layers[index].formats)
        if not any(each.kind == "int4" and each.stored_as == "floats" for each in formats):
            return self._matrices
        reader = equalize_layer(self._matrices.reader, self._spec, index)
        return replace(self._matrices, reader=reader)

    def _load(self, stated: weights.Weights, formats: Formats, prefix: str, loader: MatrixLoader) -> _Loaded:
        loaded, spec, family = _Loaded(), self._spec, self._spec.family
        divisors: Mapping[str, Tensor] = (
            loader.reader.norm_divisors if isinstance(loader.reader, EqualizedLayer) else {}
        )
        for role, weight in stated.items():
            if isinstance(weight, weights.Linear):
                loaded.matrices[role] = loader.linear(weight, formats, prefix)
                loaded.biases[role] = loader.bias(weight, prefix)
            elif weight.is_norm:
                scales = (loader.vector(weight, prefix) + family.norm_offset(role)) / divisors.get(role, 1.0)
                epsilon = spec.post_norm_eps if role.startswith("post_") else None
                loaded.norms[role] = Norm(scales, epsilon or spec.norm_eps, centered=family.norm == "layer")
            else:
                loaded.vectors[role] = loader.vector(weight, prefix)
        return loaded

    def _embedding(
        self, table: Matrix | HostTable | None, scale: float, norm_eps: float | None = None
    ) -> Embedding | None:
        if table is None:
            return None
        assert isinstance(table, Tensor | GgmlMatrix | HostTable)
        return Embedding(table, self._matrices.dtype, self._shard.vocab.start, scale, norm_eps)

    def _per_layer_inputs(self, table: Matrix | HostTable | None, outer: _Loaded) -> PerLayerInputs | None:
        per_layer = self._spec.layers[0].per_layer_embedding
        embedding = per_layer and self._embedding(table, per_layer.size**0.5)
        if not embedding:
            return None
        return PerLayerInputs(
            embedding, outer.matrices["per_layer_model_proj"], outer.norms["per_layer_model_norm"]
        )

    def _mtp(self, layer_spec: LayerSpec, outer: _Loaded) -> MtpHead:
        loaded = outer.under(MTP)
        layer = self._layer(layer_spec, loaded)
        assert isinstance(layer.mixer, Attention | MLA)
        mixer = replace(layer.mixer, params=layer.mixer.params._replace(first_position=1))
        return MtpHead(
            embedding_norm=loaded.norms["embedding_norm"],
            hidden_norm=loaded.norms["hidden_norm"],
            fc=loaded.matrices["fc"],
            embedding_fc=loaded.matrices.get("embedding_fc"),
            layer=replace(layer, mixer=mixer),
            norm=loaded.input_norm("norm", self._spec.hidden_size),
        )

    def _layer(self, layer: LayerSpec, loaded: _Loaded) -> DecoderLayer:
        norms, per_layer_gate = loaded.norms, None
        if per_layer := layer.per_layer_embedding:
            gate, down = loaded.matrices["per_layer_gate"], loaded.matrices["per_layer_proj"]
            per_layer_gate = PerLayerGate(gate, down, norms["per_layer_norm"], per_layer.activation)
        return DecoderLayer(
            ngram=self._ngram(layer, loaded),
            pre_mixer_norm=loaded.input_norm("pre_mixer_norm", self._spec.hidden_size),
            mixer=self._mixer(layer.mixer, loaded) if layer.mixer else None,
            post_mixer_norm=norms.get("post_mixer_norm"),
            pre_ffn_norm=loaded.input_norm("pre_ffn_norm", self._spec.hidden_size),
            ffn=self._ffn(layer.ffn, loaded) if layer.ffn else None,
            post_ffn_norm=norms.get("post_ffn_norm"),
            per_layer_gate=per_layer_gate,
            output_scalar=loaded.vectors.get("output_scalar"),
        )

    def _ngram(self, layer: LayerSpec, loaded: _Loaded) -> NgramEmbedding | None:
        if not (stated := layer.ngram):
            return None
        assert loaded.ngram_table
        constants = stated.multipliers, stated.head_rows, stated.head_starts
        multipliers, head_rows, head_starts = (torch.tensor(each, device=self._device) for each in constants)
        key, query, conv = (loaded.norms[f"ngram_{kind}_norm"] for kind in ("key", "query", "conv"))
        return NgramEmbedding(
            hash=NgramHash(multipliers, head_rows, head_starts, stated.end_token),
            table=loaded.ngram_table,
            projection=loaded.matrices["ngram_proj"],
            params=NgramParams(
                key, query, conv, loaded.vectors["ngram_conv_weight"].view(-1, stated.conv_width)
            ),
        )

    def _mixer(self, mixer: mixers.Mixer, loaded: _Loaded) -> Attention | MLA | LinearAttention:
        if isinstance(mixer, mixers.Attention):
            return self._attention(mixer, loaded)
        if isinstance(mixer, mixers.MLA):
            return self._mla(mixer, loaded)
        if isinstance(mixer, mixers.Mamba2):
            return self._mamba2(mixer, loaded)
        return self._delta_net(mixer, loaded)

    def _ffn(self, stated: ffn.FFN, loaded: _Loaded) -> MLP | MoE | ParallelMoE:
        return _mlp(stated, loaded) if isinstance(stated, ffn.MLP) else self._moe(stated, loaded)

    def _attention(self, attention: mixers.Attention, loaded: _Loaded) -> Attention:
        spec, head_dim, window = self._spec, attention.head_dim, attention.sliding_window
        rope = spec.sliding_rope if window and spec.sliding_rope else spec.rope
        rope = rope if attention.uses_rope else NO_ROPE
        num_heads, gate = attention.heads(self._shard).size, attention.output_gate
        qk_norm, shares = loaded.norms.get("qk_norm"), None
        if attention.qk_norm == "unweighted":
            qk_norm = self._unweighted_norm((num_heads + attention.kv_heads(self._shard).size) * head_dim)
        elif attention.qk_norm == "all_heads":
            shares = qk_norm_shares(attention, self._shard).to(self._device)
        if qk_norm:
            qk_norm = qk_norm._replace(
                weight=qk_norm.weight.view(-1, head_dim), includes_values=attention.v_norm
            )
        build: Callable[..., Attention] = Attention
        if indexer := attention.indexer:
            index_proj, index_norm = loaded.matrices["index_proj"], loaded.norms["index_norm"]
            build = partial(SparseAttention, indexer=indexer, index_proj=index_proj, index_norm=index_norm)
        return build(
            qkv_proj=loaded.matrices["qkv_proj"],
            qkv_bias=loaded.biases["qkv_proj"],
            qk_norm=qk_norm,
            qk_norm_shares=shares,
            o_proj=loaded.matrices["o_proj"],
            o_bias=loaded.biases["o_proj"],
            num_heads=num_heads,
            head_dim=head_dim,
            output_gate=gate.function if gate else None,
            num_gates=num_heads * attention.gates_per_head,
            writes_cache=attention.kv_source_layer is None,
            rotary=self._rotary(rope, head_dim, spec.family.interleaved_rope),
            params=AttentionParams(attention.scale, window, attention.soft_cap, loaded.vectors.get("sinks")),
            hadamard=None if spec.cache_format == "FP16" else self._hadamard(head_dim),
        )

    def _mla(self, mla: mixers.MLA, loaded: _Loaded) -> MLA:
        rope, kv_b_proj, hadamards = self._spec.rope, loaded.matrices["kv_b_proj"], None
        assert isinstance(kv_b_proj, Tensor)
        if self._spec.cache_format != "FP16":
            hadamards = self._hadamard(mla.rope_dim), self._hadamard(mla.kv_lora_rank)
        norms = {role: norm._replace(epsilon=mla.norm_eps) for role, norm in loaded.norms.items()}
        return MLA(
            spec=mla,
            in_proj=loaded.matrices["in_proj"],
            in_bias=loaded.biases["in_proj"],
            latent_norm=norms["latent_norm"],
            query_norm=norms.get("query_norm"),
            q_b_proj=loaded.matrices.get("q_b_proj"),
            kv_b_proj=kv_b_proj.to(self._matrices.dtype).view(
                -1, mla.nope_dim + mla.value_dim, mla.kv_lora_rank
            ),
            o_proj=loaded.matrices["o_proj"],
            o_bias=loaded.biases["o_proj"],
            rotary=self._rotary(rope, mla.head_dim, mla.interleaved_rope),
            params=AttentionParams(rope.yarn_mscale(rope.mscale_all_dim) ** 2 * mla.head_dim**-0.5),
            hadamards=hadamards,
        )

    def _delta_net(self, delta_net: mixers.GatedDeltaNet, loaded: _Loaded) -> LinearAttention:
        vectors = loaded.vectors
        conv_weight = vectors["conv_weight"].view(-1, delta_net.conv_width)
        norm = Norm(vectors["output_norm"], self._spec.norm_eps)
        params = DeltaNetParams(
            conv_weight, vectors["a_log"], vectors["dt_bias"], norm, delta_net.sigmoid_gate
        )
        return LinearAttention(
            loaded.matrices["in_proj"], loaded.matrices["out_proj"], params, delta_net.swapped_heads
        )

    def _mamba2(self, mamba: mixers.Mamba2, loaded: _Loaded) -> LinearAttention:
        vectors, group_size = loaded.vectors, mamba.num_value_heads // mamba.num_key_heads * mamba.value_dim
        params = Mamba2Params(
            conv_weight=vectors["conv_weight"].view(-1, mamba.conv_width),
            conv_bias=vectors.get("conv_bias"),
            a_log=vectors["a_log"],
            dt_bias=vectors["dt_bias"],
            skip=vectors["skip"],
            norm=Norm(vectors["output_norm"].view(-1, group_size), self._spec.norm_eps),
        )
        return LinearAttention(loaded.matrices["in_proj"], loaded.matrices["out_proj"], params)

    def _moe(self, moe: ffn.MoE, loaded: _Loaded) -> MoE | ParallelMoE:
        matrices, biases, norms = loaded.matrices, loaded.biases, loaded.norms
        experts = RoutedExperts(
            router=matrices["router"],
            router_bias=biases["router"],
            experts=Experts(
                weights=loaded.cached_experts or self._take_experts(moe, loaded),
                activation=moe.activation,
                top_k=moe.top_k,
                renormalize=moe.renormalize,
                expert_scales=loaded.vectors.get("expert_scales"),
                scoring=moe.scoring,
                correction_bias=loaded.vectors.get("correction_bias"),
            ),
        )
        shared = _mlp(moe.shared, loaded) if moe.shared else None
        if moe.latent_size:
            return LatentMoE(
                experts, shared, to_latent=matrices["to_latent"], from_latent=matrices["from_latent"]
            )
        if not (shared and isinstance(moe, ffn.ParallelMoE)):
            gate = matrices.get("shared_gate")
            assert isinstance(gate, Tensor | None)
            return MoE(experts, shared, gate)
        return ParallelMoE(
            experts=experts,
            mlp=shared,
            router_norm=Norm(
                loaded.vectors["router_scale"] * self._spec.hidden_size**-0.5, self._spec.norm_eps
            ),
            pre_experts_norm=norms["pre_experts_norm"],
            post_experts_norm=norms["post_experts_norm"],
            post_mlp_norm=norms["post_shared_norm"],
        )


def _mlp(mlp: ffn.MLP, loaded: _Loaded) -> MLP:
    return MLP(loaded.matrices["gate_up_proj"], loaded.matrices["down_proj"], mlp.activation)
