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


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv_proj: Matrix  # the query, key and value heads, and then the output gates if there are any
    qkv_bias: Tensor | None
    qk_norm: Norm | None
    o_proj: Matrix  # [hidden, num_heads * head_dim]
    o_bias: Tensor | None
    num_heads: int  # in this shard
    head_dim: int
    has_output_gate: bool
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
        output = context.kernels.paged_attention(queries, cache, batch, self.params)
        if self.hadamard is not None:
            output = output @ self.hadamard.T
        if gates is None:
            return output.flatten(1)
        return context.kernels.sigmoid_gate(output.flatten(1), gates)

    def project_and_cache(
        self, hidden: LinearInput, cache: KVCache, context: ForwardContext, lora: LayerLora
    ) -> tuple[Tensor, Tensor | None]:
        """Writes the tokens' keys and values to the cache. Returns their queries and output gates."""
        kernels, gates = context.kernels, None
        slot_mapping = (
            context.window_batch if self.params.sliding_window else context.batch
        ).device.slot_mapping
        qkv = context.ops.linear(hidden, self.qkv_proj, self.qkv_bias)
        qkv = lora.add("qkv_proj", hidden, qkv).view(len(hidden), -1, self.head_dim)
        if self.has_output_gate:
            qkv, gates = qkv[:, : -self.num_heads], qkv[:, -self.num_heads :].flatten(1)
        rope = context.ropes[self.rotary]
        kernels.rope_and_cache(qkv, self.qk_norm, rope, slot_mapping, cache if self.writes_cache else None)
        if self.hadamard is not None:
            qkv = qkv @ self.hadamard
            if self.writes_cache:
                kernels.quantize_and_cache(qkv, slot_mapping, cache)
        return qkv[:, : self.num_heads], gates

    def project_output(self, mixed: Tensor, ops: LinearOps, lora: LayerLora) -> Tensor:
        return lora.add("o_proj", mixed, ops.linear(mixed, self.o_proj, self.o_bias))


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
