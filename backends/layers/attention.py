"""Self-attention over a paged KV cache, and the allocation of that cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from backends.kernels.batch import Batch
from backends.kernels.interface import AttentionParams, Kernels, KVCache, LinearOps, Norm, RopeTable
from backends.layers.lora import LayerLora
from backends.quantization.packed import Matrix
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec
from loaders.planner.plan import BLOCK_TOKENS


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv_proj: Matrix  # [(num_heads + 2 * num_kv_heads) * head_dim, hidden]
    qkv_bias: Tensor | None
    qk_norm: Norm | None
    o_proj: Matrix  # [hidden, num_heads * head_dim]
    o_bias: Tensor | None  # only one shard has it, because the shards' outputs are summed
    num_heads: int  # in this shard
    head_dim: int
    params: AttentionParams
    hadamard: Tensor | None  # with a quantized KV cache

    def forward(
        self,
        hidden: Tensor,
        batch: Batch,
        rope: RopeTable,
        cache: KVCache,
        kernels: Kernels,
        ops: LinearOps,
        lora: LayerLora,
    ) -> Tensor:
        """Returns [tokens, num_heads * head_dim], the input of `project_output`."""
        qkv = ops.linear(hidden, self.qkv_proj, self.qkv_bias)
        qkv = lora.add("qkv_proj", hidden, qkv).view(len(hidden), -1, self.head_dim)
        kernels.rope_and_cache(qkv, self.qk_norm, rope, batch.device.slot_mapping, cache)
        if self.hadamard is not None:
            qkv = qkv @ self.hadamard
            kernels.quantize_and_cache(qkv, batch.device.slot_mapping, cache)
        output = kernels.paged_attention(qkv[:, : self.num_heads], cache, batch, self.params)
        if self.hadamard is not None:
            output = output @ self.hadamard.T
        return output.flatten(1)

    def project_output(self, attn_output: Tensor, ops: LinearOps, lora: LayerLora) -> Tensor:
        return lora.add("o_proj", attn_output, ops.linear(attn_output, self.o_proj, self.o_bias))


def allocate_kv_cache(
    spec: ModelSpec, shard: Shard, num_blocks: int, dtype: torch.dtype, device: torch.device
) -> list[KVCache]:
    """Returns each layer's cache. Only block 0 is initialized, because dummy batches read it."""
    shape = (shard.layers.size, 2, num_blocks, shard.kv_heads.size, BLOCK_TOKENS)
    quantized = spec.cache_format != "FP16"
    width = spec.head_dim // (2 if spec.cache_format == "Q4" else 1)
    tensors = [torch.empty(*shape, width, dtype=torch.uint8 if quantized else dtype, device=device)]
    if quantized:
        tensors.append(torch.empty(shape, dtype=torch.float32, device=device))
    for tensor in tensors:
        tensor[:, :, 0] = 0
    return [
        KVCache(spec.cache_format, *(half for tensor in tensors for half in tensor[layer]))
        for layer in range(shard.layers.size)
    ]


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
