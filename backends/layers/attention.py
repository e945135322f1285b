"""Self-attention over a paged KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from backends.kernels.interface import AttentionParams, KVCache, LinearInput, LinearOps, Norm
from backends.layers.cache import LayerCache
from backends.layers.context import ForwardContext
from backends.layers.lora import LayerLora
from backends.layers.rope import RotaryEmbedding
from backends.quantization.packed import Matrix
from loaders.models import mixers
from loaders.models.mixers import GateFunction
from loaders.models.shard import Shard


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv_proj: Matrix  # the query, key and value heads, and then the output gates if there are any
    qkv_bias: Tensor | None
    qk_norm: Norm | None
    # Set if QK-norm spans all heads: the weight of each head's squares in the queries' and the keys' mean.
    qk_norm_shares: Tensor | None
    o_proj: Matrix  # [hidden, num_heads * head_dim]
    o_bias: Tensor | None
    num_heads: int  # in this shard
    head_dim: int
    output_gate: GateFunction | None
    num_gates: int  # in this shard
    writes_cache: bool  # If not, the layer has only queries, and its cache is an earlier layer's.
    rotary: RotaryEmbedding
    params: AttentionParams
    hadamard: Tensor | None  # with a quantized KV cache

    def forward(
        self, hidden: LinearInput, cache: LayerCache, context: ForwardContext, lora: LayerLora
    ) -> Tensor:
        """Returns [tokens, num_heads * head_dim], the input of `project_output`."""
        assert isinstance(cache, KVCache)
        queries, gates = self.project_and_cache(hidden, cache, context, lora)
        batch = context.window_batch if self.params.sliding_window else context.batch
        params = self.params
        if context.images:
            params = params._replace(lookahead=context.images.lookahead(bool(params.sliding_window)))
        return self.finish(context.kernels.paged_attention(queries, cache, batch, params), gates, context)

    def finish(self, output: Tensor, gates: Tensor, context: ForwardContext) -> Tensor:
        """Undoes the rotation of a quantized cache, and applies the output gates."""
        if self.hadamard is not None:
            output = output @ self.hadamard.T
        if not self.output_gate:
            return output.flatten(1)
        return context.kernels.gate_output(output.flatten(1), gates, self.output_gate)

    def write_cache(self, hidden: LinearInput, cache: LayerCache, context: ForwardContext) -> None:
        """Caches the tokens without attending to any."""
        assert isinstance(cache, KVCache)
        self.project_and_cache(hidden, cache, context, LayerLora())

    def project_and_cache(
        self, hidden: LinearInput, cache: KVCache, context: ForwardContext, lora: LayerLora
    ) -> tuple[Tensor, Tensor]:
        """Writes the tokens' keys and values to the cache. Returns their queries and output gates."""
        kernels, norm = context.kernels, self.qk_norm
        slot_mapping = (
            context.window_batch if self.params.sliding_window else context.batch
        ).device.slot_mapping
        qkv = context.ops.linear(hidden, self.qkv_proj, self.qkv_bias)
        qkv, gates = lora.add("qkv_proj", hidden, qkv).tensor_split([qkv.shape[1] - self.num_gates], dim=1)
        qkv = qkv.view(len(hidden), -1, self.head_dim)
        if norm and self.qk_norm_shares is not None:
            norm = norm._replace(
                mean_squares=context.all_reduce(kernels.weighted_squares(qkv, self.qk_norm_shares))
            )
        rope = context.ropes[self.rotary]
        kernels.rope_and_cache(qkv, norm, rope, slot_mapping, cache if self.writes_cache else None)
        if self.hadamard is not None:
            qkv = qkv @ self.hadamard
            if self.writes_cache:
                kernels.quantize_and_cache(qkv, slot_mapping, cache)
        return qkv[:, : self.num_heads], gates

    def project_output(self, mixed: Tensor, ops: LinearOps, lora: LayerLora) -> Tensor:
        return lora.add("o_proj", mixed, ops.linear(mixed, self.o_proj, self.o_bias))


def qk_norm_shares(attention: mixers.Attention, shard: Shard) -> Tensor:
    """Returns [the heads of `qkv`, 2]. The shards that hold the same KV head divide its share."""
    heads, kv_heads = attention.heads(shard).size, attention.kv_heads(shard).size
    shares = torch.zeros(heads + 2 * kv_heads, 2)
    shares[:heads, 0] = 1
    shares[heads : heads + kv_heads, 1] = heads / kv_heads
    return shares / (attention.num_heads * attention.head_dim)


def hadamard_matrix(head_dim: int) -> Tensor:
    """Returns an orthogonal matrix of Hadamard blocks with random signs.

    Keys have outlier channels that would use up the whole range of a scale, and this rotation spreads them
    out. Rotating queries and keys alike preserves their dot products, and the output is rotated back.
    """
    block = torch.ones(1, 1)
    while head_dim % (2 * len(block)) == 0:
        block = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, block)
    signs = 2 * torch.randint(2, (head_dim, 1), generator=torch.Generator().manual_seed(0)) - 1
    return signs * torch.kron(torch.eye(head_dim // len(block)), block)
