"""The operations that the layers call. Each has a reference implementation in torch and one in Triton.

For a few tokens on a CPU, the reference takes the shortcuts in `cpu.py`.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from backends.kernels.batch import Batch
from backends.quantization.packed import Matrix
from loaders.models.spec import Activation, CacheFormat

Q4_STEP_PER_RMS = 0.36  # close to the best width of 16 equal steps for normally distributed values
FP8_MAX = 448.0


class Norm(NamedTuple):
    weight: Tensor  # float32; for QK-norm, [query and key heads, head_dim]
    epsilon: float
    centered: bool = False  # LayerNorm rather than RMSNorm


class RopeTable(NamedTuple):
    """Pair i is dimensions (2i, 2i + 1) if interleaved, and otherwise (i, i + rotary_dim / 2)."""

    cos_sin: Tensor  # float32 [tokens, head_dim]: the cosines, then the sines
    rotary_dim: int  # later dimensions are not rotated
    interleaved: bool = False


class AttentionParams(NamedTuple):
    scale: float
    sliding_window: int = 0  # 0 attends to the whole context
    soft_cap: float = 0.0


class KVCache(NamedTuple):
    """One layer's keys and values, [block, KV head, token, head_dim], and scales, [block, KV head, token].

    Before scaling, a code stands for its bits as an e4m3 number (FP8), `code - 128` (Q8) or `code - 7.5`
    (Q4). In Q4, byte i holds dimension i in its low bits, and dimension i + head_dim / 2 in its high bits.
    """

    format: CacheFormat
    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None


class Kernels(Protocol):
    """`qkv` is [tokens, query heads + key heads + value heads, head_dim]."""

    def add_and_norm(self, hidden: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Adds `update` to `hidden` in place, and returns the normalized sum."""

    def rope_and_cache(
        self, qkv: Tensor, norm: Norm | None, rope: RopeTable, slot_mapping: Tensor, cache: KVCache
    ) -> None:
        """Applies QK-norm and RoPE in place, and writes keys and values to the cache if it is unquantized."""

    def quantize_and_cache(self, qkv: Tensor, slot_mapping: Tensor, cache: KVCache) -> None:
        """Writes keys and values to a quantized cache."""

    def paged_attention(
        self, queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams
    ) -> Tensor:
        """Causal attention over each sequence's blocks. `queries` is a view of `qkv`. Padding gets zeros."""

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Returns activation(first half of each row) * second half."""

    def sample(self, logits: Tensor, greedy_ids: Tensor, sampling_params: Tensor) -> Tensor:
        """Samples a token for each row, by inverse transform in vocabulary order.

        A row of `sampling_params` holds temperature (0 is greedy), top-k, top-p, min-p and a uniform number
        below 1, in float32. Tokens that tie with the last one to pass a filter pass too.
        """


class LinearOps(Protocol):
    def linear(self, inputs: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        """Returns `inputs @ matrix.T + bias`, contiguous."""

    def fuses_activation(self, num_tokens: int, gate_up: Matrix) -> bool:
        """Whether `gated` is faster than `linear` followed by `act_and_mul`, for this many tokens."""

    def gated(self, inputs: Tensor, gate_up: Matrix, activation: Activation) -> Tensor:
        """Fuses `linear` and `act_and_mul`."""

    def experts(
        self,
        inputs: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: Matrix,
        down: Matrix,
        activate: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Runs each token through its experts' MLPs, and returns the weighted sum.

        `topk_ids` is int64 and `topk_weights` is float32, both [tokens, top_k].
        """
