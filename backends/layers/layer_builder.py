"""Builds a decoder layer or an MTP head from its spec, and from its weights once they are on the device."""

from collections.abc import Callable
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
from backends.layers.attention import Attention, hadamard_matrix, qk_norm_shares
from backends.layers.decoder import DecoderLayer, MtpHead
from backends.layers.embedding import Embedding, PerLayerGate
from backends.layers.linear_attention import LinearAttention
from backends.layers.mla import MLA
from backends.layers.mlp import MLP, LatentMoE, MoE, ParallelMoE, RoutedExperts
from backends.layers.ngram_embedding import NgramEmbedding
from backends.layers.residual import LaneNorm
from backends.layers.rope import RotaryEmbedding
from backends.layers.sparse_attention import SparseAttention
from backends.quantization.packed import Matrix
from loaders.models import ffn, mixers
from loaders.models.rope import NO_ROPE
from loaders.models.shard import Shard
from loaders.models.spec import MTP, LayerSpec, ModelSpec

T = TypeVar("T")


@dataclass
class LoadedWeights:
    """The weights of one layer, or those outside the layers, by role."""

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

    def under(self, prefix: str) -> "LoadedWeights":
        def select(by_role: dict[str, T]) -> dict[str, T]:
            return {
                role.removeprefix(prefix): each for role, each in by_role.items() if role.startswith(prefix)
            }

        return LoadedWeights(
            select(self.matrices), select(self.biases), select(self.vectors), select(self.norms)
        )


class LayerBuilder:
    def __init__(self, spec: ModelSpec, shard: Shard, dtype: torch.dtype, device: torch.device) -> None:
        self._spec, self._shard, self._dtype, self._device = spec, shard, dtype, device
        # Layers with equal arguments share these, so that a step computes each RoPE table once.
        self._rotary = cache(partial(RotaryEmbedding, device=device))
        self._hadamard = cache(lambda size: hadamard_matrix(size).to(device, dtype))
        self._unweighted_norm = cache(lambda size: Norm(torch.ones(size, device=device), spec.norm_eps))

    def mtp_head(self, layer_spec: LayerSpec, outer: LoadedWeights) -> MtpHead:
        loaded = outer.under(MTP)
        layer = self.layer(layer_spec, loaded)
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

    def layer(self, layer: LayerSpec, loaded: LoadedWeights) -> DecoderLayer:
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

    def take_experts(self, moe: ffn.MoE, loaded: LoadedWeights) -> ExpertWeights:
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

    def _ngram(self, layer: LayerSpec, loaded: LoadedWeights) -> NgramEmbedding | None:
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

    def _mixer(self, mixer: mixers.Mixer, loaded: LoadedWeights) -> Attention | MLA | LinearAttention:
        if isinstance(mixer, mixers.Attention):
            return self._attention(mixer, loaded)
        if isinstance(mixer, mixers.MLA):
            return self._mla(mixer, loaded)
        if isinstance(mixer, mixers.Mamba2):
            return self._mamba2(mixer, loaded)
        return self._delta_net(mixer, loaded)

    def _ffn(self, stated: ffn.FFN, loaded: LoadedWeights) -> MLP | MoE | ParallelMoE:
        return _mlp(stated, loaded) if isinstance(stated, ffn.MLP) else self._moe(stated, loaded)

    def _attention(self, attention: mixers.Attention, loaded: LoadedWeights) -> Attention:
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

    def _mla(self, mla: mixers.MLA, loaded: LoadedWeights) -> MLA:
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
            kv_b_proj=kv_b_proj.to(self._dtype).view(-1, mla.nope_dim + mla.value_dim, mla.kv_lora_rank),
            o_proj=loaded.matrices["o_proj"],
            o_bias=loaded.biases["o_proj"],
            rotary=self._rotary(rope, mla.head_dim, mla.interleaved_rope),
            params=AttentionParams(rope.yarn_mscale(rope.mscale_all_dim) ** 2 * mla.head_dim**-0.5),
            hadamards=hadamards,
        )

    def _delta_net(self, delta_net: mixers.GatedDeltaNet, loaded: LoadedWeights) -> LinearAttention:
        vectors = loaded.vectors
        conv_weight = vectors["conv_weight"].view(-1, delta_net.conv_width)
        norm = Norm(vectors["output_norm"], self._spec.norm_eps)
        params = DeltaNetParams(
            conv_weight, vectors["a_log"], vectors["dt_bias"], norm, delta_net.sigmoid_gate
        )
        return LinearAttention(
            loaded.matrices["in_proj"], loaded.matrices["out_proj"], params, delta_net.swapped_heads
        )

    def _mamba2(self, mamba: mixers.Mamba2, loaded: LoadedWeights) -> LinearAttention:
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

    def _moe(self, moe: ffn.MoE, loaded: LoadedWeights) -> MoE | ParallelMoE:
        matrices, biases, norms = loaded.matrices, loaded.biases, loaded.norms
        experts = RoutedExperts(
            router=matrices["router"],
            router_bias=biases["router"],
            experts=Experts(
                weights=loaded.cached_experts or self.take_experts(moe, loaded),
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


def _mlp(mlp: ffn.MLP, loaded: LoadedWeights) -> MLP:
    return MLP(loaded.matrices["gate_up_proj"], loaded.matrices["down_proj"], mlp.activation)
