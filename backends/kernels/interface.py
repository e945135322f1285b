"""The operations that the layers call. Each has a reference implementation in torch and one in Triton.

For a few tokens on a CPU, the reference takes the shortcuts in `cpu.py`.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from backends.kernels.batch import Batch
from backends.kernels.sampling import SamplingKernels
from backends.quantization.ggml import GgmlMatrix
from backends.quantization.packed import Matrix
from loaders.models.ffn import Activation, Scoring
from loaders.models.indexer import Indexer
from loaders.models.mixers import GateFunction
from loaders.models.spec import CacheFormat

Q4_STEP_PER_RMS = 0.36  # close to the best width of 16 equal steps for normally distributed values
FP8_MAX = 448.0
FP8_MIN_AMAX = 1e-30  # gives a row of zeros a scale that can be inverted
MIN_SCORE_SUM = 1e-20  # is added to the sum of a token's top-k weights, since every sigmoid may underflow


class Norm(NamedTuple):
    weight: Tensor  # float32; for QK-norm, [query and key heads, head_dim]
    epsilon: float
    centered: bool = False  # LayerNorm rather than RMSNorm
    includes_values: bool = False  # QK-norm also normalizes the value heads, without a weight
    # Float32 [tokens, 2]. QK-norm takes these for the queries and the keys, in place of each head's own.
    mean_squares: Tensor | None = None


class LaneUpdate(NamedTuple):
    """A sublayer's output. Each residual lane gets it with the weight 2 * sigmoid(logit / lanes)."""

    values: Tensor  # [tokens, hidden]
    logits: Tensor  # [tokens, lanes]; it may be some columns of a wider tensor


class RopeTable(NamedTuple):
    """Pair i is dimensions (2i, 2i + 1) if interleaved, and otherwise (i, i + rotary_dim / 2)."""

    cos_sin: Tensor  # float32 [tokens, head_dim]: the cosines, then the sines
    rotary_dim: int  # later dimensions are not rotated
    interleaved: bool = False
    query_scales: Tensor | None = None  # float32 [tokens]; multiplies the rotated queries


class AttentionParams(NamedTuple):
    scale: float
    sliding_window: int = 0  # 0 attends to the whole context
    soft_cap: float = 0.0
    sinks: Tensor | None = None  # float32 [heads]: a logit that takes part in the softmax and has no value
    first_position: int = 0  # Earlier positions are not attended to. Only decodes support this.
    # int32 [tokens]: how many later positions of its chunk a query sees too. The last one that it sees never
    # decreases along the chunk, and its window still counts back from its own position.
    lookahead: Tensor | None = None


class KVCache(NamedTuple):
    """One layer's keys and values, [block, KV head, token, head_dim], and scales, [block, KV head, token].

    Before scaling, a code stands for its bits as an e4m3 number (FP8), `code - 128` (Q8) or `code - 7.5`
    (Q4). In Q4, byte i holds dimension i in its low bits, and dimension i + head_dim / 2 in its high bits.

    MLA's cache has one KV head. Its keys are the RoPE keys, and its values are the latents, which are wider.
    """

    format: CacheFormat
    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None


class IndexedCache(NamedTuple):
    """A sparse attention layer's keys and values, and what its indexer keeps of each group of tokens.

    A group has a row with the plain key of each token but the last, and then its pooled key. A further row
    has the RoPE cosines and sines of its first token. So any token can be computed again, as after a rejected
    draft. A token's group is its slot divided by the size of a group.
    """

    kv: KVCache
    groups: Tensor  # [group, tokens of a group + 1, the indexer's head_dim]
    max_seq_len: int


class Selection(NamedTuple):
    """The keys that each token attends to, as a block table whose blocks are the indexer's groups."""

    # int32 [tokens, groups]. An entry times `group_tokens` is the group's first row of KV head 0, among all
    # the rows of `KVCache.keys`.
    tables: Tensor
    ranges: Tensor  # int32 [tokens, 2]: the start and stop of the keys in the token's table
    group_tokens: int


class NgramHash(NamedTuple):
    """The tensors are int64. They hold the fields of the same names in the layer's statement."""

    multipliers: Tensor
    head_rows: Tensor
    head_starts: Tensor
    end_token: int


class NgramParams(NamedTuple):
    """The norms' weights are [lanes * hidden], and each lane is normalized by itself."""

    key_norm: Norm
    query_norm: Norm
    conv_norm: Norm
    conv_weight: Tensor  # float32 [lanes * hidden, width]; the last tap multiplies the current token


class DeltaNetParams(NamedTuple):
    """All are float32. The convolution's channels are the queries, keys and values."""

    conv_weight: Tensor  # [channels, width]; the last tap multiplies the current token
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    norm: Norm  # [value_dim]
    sigmoid_gate: bool = False  # in place of SiLU, on the output


class Mamba2Params(NamedTuple):
    """All are float32. The convolution's channels are C, B and x."""

    conv_weight: Tensor  # [channels, width]; the last tap multiplies the current token
    conv_bias: Tensor | None  # [channels]
    a_log: Tensor  # [heads]
    dt_bias: Tensor  # [heads]
    skip: Tensor  # [heads]: D, the weight with which x is added to the result
    norm: Norm  # [groups, a group's heads * head_dim]


class RecurrentCache(NamedTuple):
    """One layer's recurrent states. A slot that was never written may hold NaN."""

    conv: Tensor  # [slot, width - 1, channels]: the convolution's last inputs, oldest first
    state: Tensor  # float32 [slot, value head, key_dim, value_dim]


class ExpertSlots(Protocol):
    """The device's cache for a layer whose experts are in host memory."""

    @property
    def num_held(self) -> int: ...

    def fetch(self, topk_ids: Tensor) -> Tensor:
        """Brings in the experts that [tokens, top_k] names, and returns the slot of each held expert."""

    def release(self) -> None:
        """Must follow the products that read the slots."""


class ExpertWeights(NamedTuple):
    """The experts that a shard holds. Their indices in the model begin at `first_expert`."""

    gate_up: Matrix  # [experts, 2 * intermediate, hidden], or the up projections alone if there is no gate
    down: Matrix  # [experts, hidden, intermediate]
    num_experts: int  # in the model
    first_expert: int = 0
    gate_up_bias: Tensor | None = None  # [experts, 2 * intermediate]
    down_bias: Tensor | None = None  # [experts, hidden]
    cache: ExpertSlots | None = None  # With a cache, the first dimension of the stacks is its slots.

    @property
    def num_held(self) -> int:
        return self.cache.num_held if self.cache else self.down.shape[0]


class Experts(NamedTuple):
    """A token takes the `top_k` experts with the largest scores, which are also their weights."""

    weights: ExpertWeights
    activation: Activation
    top_k: int
    renormalize: bool  # the top-k weights are scaled to sum to 1
    expert_scales: Tensor | None = None  # float32 [experts]; they multiply the top-k weights last
    scoring: Scoring = Scoring()
    correction_bias: Tensor | None = None  # float32 [experts]; it changes the choice, but not the weights


class SharedExpert(NamedTuple):
    output: Tensor  # [tokens, hidden]
    gate: Tensor | None  # [1, hidden]; the output's weight is the sigmoid of its product with the inputs


@dataclass(frozen=True)
class Fp8Activations:
    """The input of an FP8 product. A token's scale maps its largest magnitude to `FP8_MAX`."""

    codes: Tensor  # e4m3 [tokens, columns], padded with zeros to the width of a packed matrix
    scales: Tensor  # float32 [tokens]
    dtype: torch.dtype  # of the values before they were quantized, and of the product

    def __len__(self) -> int:
        return len(self.codes)


LinearInput = Tensor | Fp8Activations


class Kernels(SamplingKernels, Protocol):
    """`qkv` is [tokens, query heads + key heads + value heads, head_dim].

    It and `queries` may be views of a wider projection, so that their first stride is larger than their shape
    implies.
    """

    def add_and_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Adds `update` to `hidden` in place, and returns the normalized sum."""

    def add_and_norm_fp8(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Fp8Activations:
        """Fuses `add_and_norm` with the quantization of its result."""

    def add_and_norm_lanes(self, lanes: Tensor, update: LaneUpdate | None, norm: Norm) -> Tensor:
        """`add_and_norm` for [tokens, lanes, hidden]. Each lane is normalized by itself."""

    def mix_lanes(self, normed: Tensor, low_rank: Tensor, up: Tensor) -> Tensor:
        """Returns the mean of the lanes, gated by sigmoid(silu(`low_rank` / lanes) @ `up`.T)."""

    def hash_ngrams(self, params: NgramHash, history: Tensor, batch: Batch) -> Tensor:
        """Returns each token's rows, int64 [tokens, heads]. Saves the last ids in `history`, [slot, ids]."""

    def add_ngram_values(
        self, lanes: Tensor, projected: Tensor, params: NgramParams, conv_states: Tensor, batch: Batch
    ) -> None:
        """Adds a gated value and its dilated convolution to each lane, and saves the step's states.

        A row of `projected` holds a key for each lane, and then the value.
        """

    def rope_and_cache(
        self, qkv: Tensor, norm: Norm | None, rope: RopeTable, slot_mapping: Tensor, cache: KVCache | None
    ) -> None:
        """Applies QK-norm and RoPE in place, and writes keys and values to the cache if it is unquantized.

        Without a cache, all heads are queries.
        """

    def quantize_and_cache(self, qkv: Tensor, slot_mapping: Tensor, cache: KVCache) -> None:
        """Writes keys and values to a quantized cache."""

    def paged_attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams
    ) -> Tensor:
        """Causal attention over each sequence's blocks. Padding gets zeros."""

    def norm_and_cache_latent(
        self,
        projected: Tensor,
        latent_norm: Norm,
        query_norm: Norm | None,
        rope: RopeTable,
        slot_mapping: Tensor,
        cache: KVCache,
    ) -> Tensor:
        """Takes MLA's latent, RoPE key and queries, and returns the queries, normalized if they have a norm.

        The normalized latent and the rotated key go to the cache, or stay in place if that is quantized. Both
        norms have one epsilon.
        """

    def quantize_and_cache_latent(
        self, keys: Tensor, latents: Tensor, slot_mapping: Tensor, cache: KVCache
    ) -> None:
        """Writes MLA's RoPE keys and latents to a quantized cache."""

    def latent_attention(
        self,
        rope_queries: Tensor,
        latent_queries: Tensor,
        cache: KVCache,
        batch: Batch,
        params: AttentionParams,
    ) -> Tensor:
        """MLA's attention for the decodes. Queries are [decodes, heads, size], with any first two strides.

        A score is a query's product with the RoPE key plus the other's with the latent. Returns the weighted
        latents, [decodes, heads, latent]. Padding gets zeros.
        """

    def weighted_squares(self, qkv: Tensor, head_weights: Tensor) -> Tensor:
        """Returns each head's sum of squares times the float32 [heads, 2] matrix, as float32 [tokens, 2]."""

    def gate_output(self, values: Tensor, gates: Tensor, function: GateFunction) -> Tensor:
        """Multiplies `values` by the function of `gates` in place. A gate may cover a run of columns."""

    def gated_delta_net(
        self, projected: Tensor, params: DeltaNetParams, cache: RecurrentCache, batch: Batch
    ) -> Tensor:
        """Runs the convolution, the gated delta rule and the gated norm, and saves the step's states.

        A row of `projected` holds the queries, keys, values, output gates (z), write strengths (b) and decays
        (a). Returns [tokens, value heads * value_dim]. Padding gets zeros.
        """

    def mamba2(self, projected: Tensor, params: Mamba2Params, cache: RecurrentCache, batch: Batch) -> Tensor:
        """Runs the convolution, the state space model and the gated norm, and saves the step's states.

        A row of `projected` holds C, B, x, the output gates (z) and the time steps (dt). Returns [tokens,
        heads * head_dim]. Padding gets zeros.
        """

    def index_tokens(
        self, projected: Tensor, norm: Norm, rope: RopeTable, slot_mapping: Tensor, groups: Tensor
    ) -> Tensor:
        """Caches the indexer's keys, and pools each group that they complete. Returns its rotated queries.

        `projected` is [tokens, query heads + 1, head_dim].
        """

    def select_keys(
        self, queries: Tensor, cache: IndexedCache, indexer: Indexer, first_position: int, batch: Batch
    ) -> Selection:
        """A group's score is the sum of its positive products with the indexer's queries."""

    def sparse_attention(self, queries: Tensor, cache: KVCache, selection: Selection, scale: float) -> Tensor:
        """Attention over each token's selection. A token without keys gets zeros."""

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Returns activation(first half of each row) * second half, or without a gate activation(row)."""

    def act_and_mul_fp8(self, gate_up: Tensor, activation: Activation) -> Fp8Activations:
        """Fuses `act_and_mul` with the quantization of its result."""


class LinearOps(Protocol):
    def quantizes_inputs(self, num_tokens: int, matrix: Matrix) -> bool:
        """Whether this product runs in FP8. Only then may its inputs be quantized already."""

    def linear(self, inputs: LinearInput, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        """Returns `inputs @ matrix.T + bias`, contiguous."""

    def embedding(self, row_ids: Tensor, table: GgmlMatrix, dtype: torch.dtype) -> Tensor:
        """Returns these rows of a quantized table."""

    def fuses_activation(self, num_tokens: int, gate_up: Matrix) -> bool:
        """Whether `gated` is faster than `linear` followed by `act_and_mul`, for this many tokens."""

    def gated(self, inputs: LinearInput, gate_up: Matrix, activation: Activation) -> Tensor:
        """Fuses `linear` and `act_and_mul`."""

    def moe(
        self, inputs: Tensor, logits: Tensor, experts: Experts, shared: SharedExpert | None = None
    ) -> Tensor:
        """Runs each token through its experts' MLPs, and returns the weighted sum.

        An expert that the shard does not hold adds nothing.
        """
