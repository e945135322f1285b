"""Qwen4 and its preview, Qwen3.8-Flash-Next: Qwen3.5 with residual lanes, sparse attention and n-grams."""

from itertools import islice
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from loaders.models.families.llama import FULL, SmallCount
from loaders.models.families.qwen3_5 import Qwen35Config, Qwen35MoeConfig
from loaders.models.ffn import FFN, MLP
from loaders.models.indexer import Indexer
from loaders.models.mixers import Attention, GatedDeltaNet
from loaders.models.ngram_embedding import NgramEmbedding, hash_multipliers, primes_from
from loaders.models.residual_lanes import ResidualLanes
from loaders.models.rope import Count
from loaders.models.spec import LayerSpec, ModelSpec

_TwoToEight = Annotated[int, msgspec.Meta(ge=2, le=8)]
_SPARSE = ("qwen_sparse_attention", "indexed_attention")  # what transformers saves for full_attention


class Qwen4ExpConfig(Qwen35MoeConfig, kw_only=True):
    family = replace(Qwen35Config.family, multimodal_type="qwen4_exp")

    partial_rotary_factor: float | None = None
    num_experts: SmallCount = 512
    num_experts_per_tok: SmallCount = 10
    norm_topk_prob: bool = True
    output_gate_type: Literal["swish", "silu", "sigmoid"] = "silu"  # type: ignore[assignment]
    hc_count: _TwoToEight = 4
    hc_lowrank: Count = 320
    indexer_n_heads: SmallCount
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Count
    indexer_budget: Count = 2048
    indexer_compress_ratio: Literal[1, 2, 4, 8, 16] = 4  # A group must lie within one block of the cache.
    ple_layer_ids: Annotated[frozenset[int], msgspec.Meta(max_length=4)] = frozenset()  # They count from 1.
    ple_embed_dim: Count | None = None
    ple_conv_kernel_size: _TwoToEight = 4
    ngram_size: _TwoToEight = 3
    heads_per_ngram: Annotated[int, msgspec.Meta(gt=0, le=16)] = 8
    ngram_vocab_size_base: Annotated[int, msgspec.Meta(gt=0, le=2**28)] = 20_000_000
    make_ngram_vocab_size_divisible_by: Count = 128
    seed: int = 1234
    eos_token_id: int | Annotated[list[int], msgspec.Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        if self.layer_types:
            self.layer_types = [FULL if kind in _SPARSE else kind for kind in self.layer_types]

    def to_spec(self) -> ModelSpec:
        if not all(1 <= number <= self.num_hidden_layers for number in self.ple_layer_ids):
            raise ValueError(f"ple_layer_ids must be from 1 to {self.num_hidden_layers}")
        spec = super().to_spec()
        if spec.rope.rotary_dim(spec.attention.head_dim) > self.indexer_head_dim:
            raise ValueError("RoPE rotates more channels than indexer_head_dim")
        return spec

    def layer(self, index: int) -> LayerSpec:
        layer, has_ngrams = replace(super().layer(index), lanes=self._lanes), index + 1 in self.ple_layer_ids
        if not isinstance(layer.mixer, GatedDeltaNet):
            if has_ngrams:
                raise ValueError("ple_layer_ids may name only layers of linear attention")
            return layer
        mixer = replace(layer.mixer, sigmoid_gate=self.output_gate_type == "sigmoid")
        return replace(layer, mixer=mixer, ngram=self._ngram(index) if has_ngrams else None)

    def mtp_layer(self) -> LayerSpec:
        return replace(super().mtp_layer(), lanes=self._lanes)

    def attention(self, index: int) -> Attention:
        top_groups, rest = divmod(self.indexer_budget, self.indexer_compress_ratio)
        if rest:
            raise ValueError("indexer_budget must be a multiple of indexer_compress_ratio")
        indexer = Indexer(
            self.indexer_n_heads, self.indexer_head_dim, self.indexer_compress_ratio, top_groups
        )
        return replace(super().attention(index), indexer=indexer)

    def ffn(self, index: int) -> FFN:
        return replace(super().ffn(index), renormalize=self.norm_topk_prob)

    @property
    def _lanes(self) -> ResidualLanes:
        return ResidualLanes(self.hc_count, self.hc_lowrank)

    def _ngram(self, index: int) -> NgramEmbedding:
        table = sorted(self.ple_layer_ids).index(index + 1)
        heads = (self.ngram_size - 1) * self.heads_per_ngram
        head_dim, rest = divmod(self.ple_embed_dim or self.hidden_size, heads)
        if rest:
            raise ValueError(f"ple_embed_dim must be a multiple of the {heads} n-gram heads")
        if self.eos_token_id is None:
            raise ValueError("n-gram embeddings need eos_token_id")
        rows = tuple(islice(primes_from(self.ngram_vocab_size_base), table * heads, (table + 1) * heads))
        return NgramEmbedding(
            multipliers=hash_multipliers(self.ngram_size, self.vocab_size, self.seed, table),
            head_rows=rows,
            table_rows=sum(rows) + -sum(rows) % self.make_ngram_vocab_size_divisible_by,
            head_dim=head_dim,
            conv_width=self.ple_conv_kernel_size,
            end_token=self.eos_token_id if isinstance(self.eos_token_id, int) else self.eos_token_id[0],
            lanes=self.hc_count,
        )


class Qwen4MoeConfig(Qwen4ExpConfig, kw_only=True):
    family = replace(Qwen35Config.family, multimodal_type="qwen4_moe")

    indexer_n_heads: SmallCount = 4
    indexer_head_dim: Count = 256


class Qwen4Config(Qwen4MoeConfig, kw_only=True):
    family = replace(Qwen35Config.family, multimodal_type="qwen4")

    intermediate_size: Count = 12288
    indexer_n_heads: SmallCount = 16

    def ffn(self, index: int) -> FFN:
        return MLP(self.intermediate_size)
