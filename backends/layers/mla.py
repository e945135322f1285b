"""Multi-head latent attention (MLA), whose cache has one latent and one RoPE key for each token.

A head's key is the RoPE key followed by a projection of the latent, and its value is another projection. A
decode absorbs those projections into its query and its output, and attends to the latents themselves. That
takes two to three times the arithmetic, so a prefill expands the keys and values of its context instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from backends.kernels.interface import AttentionParams, KVCache, LinearInput, LinearOps, Norm
from backends.kernels.reference import gather_kv
from backends.layers.cache import LayerCache
from backends.layers.context import ForwardContext
from backends.layers.lora import LayerLora
from backends.layers.mla_prefill import ExpandedPrefill, PrefillRun
from backends.layers.rope import RotaryEmbedding
from backends.quantization.packed import Matrix
from loaders.models import mixers
from loaders.planner import mla_memory
from loaders.planner.plan import BLOCK_TOKENS


class _UpProjection(NamedTuple):
    """kv_b_proj for one step. LoRA's ranks are further dimensions of the latent, and B their weights."""

    keys: Tensor  # [heads, nope_dim, latent + ranks]
    values: Tensor  # [heads, value_dim, latent + ranks]
    lora_a: Tensor | None = None  # [ranks, latent]
    unused: Tensor | None = None  # [tokens, ranks]

    def widen(self, latents: Tensor, tokens: Tensor | slice) -> Tensor:
        """Appends the ranks to [rows, any, latent]. Each row has the adapters of its entry in `tokens`."""
        if self.lora_a is None or self.unused is None:
            return latents
        return torch.cat(
            [latents, linear(latents, self.lora_a).masked_fill_(self.unused[tokens, None], 0)], 2
        )

    def narrow(self, widened: Tensor, tokens: slice) -> Tensor:
        """The transpose of `widen`. NaN in an adapter reaches only its own tokens, through the values."""
        if self.lora_a is None or self.unused is None:
            return widened
        latents, ranks = widened.split_with_sizes(self.lora_a.shape[::-1], 2)
        return latents + ranks.masked_fill(self.unused[tokens, None], 0) @ self.lora_a.nan_to_num()


@dataclass(frozen=True, kw_only=True)
class MLA:
    spec: mixers.MLA
    in_proj: Matrix  # the latent, the RoPE key, and then the queries' latent or else the queries
    in_bias: Tensor | None
    latent_norm: Norm
    query_norm: Norm | None
    q_b_proj: Matrix | None  # Each head's RoPE channels come first.
    kv_b_proj: Tensor  # [heads, nope_dim + value_dim, latent]
    o_proj: Matrix  # [hidden, heads * value_dim]
    o_bias: Tensor | None
    rotary: RotaryEmbedding
    params: AttentionParams
    hadamards: tuple[Tensor, Tensor] | None  # with a quantized cache: for the RoPE keys, and for the latents

    def forward(
        self, hidden: LinearInput, cache: LayerCache, context: ForwardContext, lora: LayerLora
    ) -> Tensor:
        """Returns [tokens, heads * value_dim], the input of `project_output`."""
        assert isinstance(cache, KVCache)
        spec, batch, heads = self.spec, context.batch, len(self.kv_b_proj)
        queries = self.project_and_cache(hidden, cache, context, lora)
        if self.q_b_proj is not None:
            queries = lora.add("q_b_proj", queries, context.ops.linear(queries, self.q_b_proj))
        queries = queries.view(len(queries), heads, spec.head_dim)
        rope, slot_mapping = context.ropes[self.rotary], batch.device.slot_mapping
        context.kernels.rope_and_cache(queries, None, rope, slot_mapping, None)

        output, up = queries.new_empty(len(queries), heads, spec.value_dim), self._up_projection(lora)
        if num_decodes := batch.step.num_decodes:
            self._decode(queries[:num_decodes], cache, up, context, output[:num_decodes])
        if batch.step.max_prefill_len:
            for run in batch.derive(ExpandedPrefill(heads, 2 * spec.expanded_dim * queries.element_size())):
                self._prefill(queries[run.tokens], cache, up, run, context, output[run.tokens])
        return output.flatten(1)

    def project_output(self, mixed: Tensor, ops: LinearOps, lora: LayerLora) -> Tensor:
        return lora.add("o_proj", mixed, ops.linear(mixed, self.o_proj, self.o_bias))

    def write_cache(self, hidden: LinearInput, cache: LayerCache, context: ForwardContext) -> None:
        """Caches the tokens without attending to any."""
        assert isinstance(cache, KVCache)
        self.project_and_cache(hidden, cache, context, LayerLora())

    def project_and_cache(
        self, hidden: LinearInput, cache: KVCache, context: ForwardContext, lora: LayerLora
    ) -> Tensor:
        """Writes the tokens' latents to the cache. Returns their queries, or the queries' own latent."""
        kernels, slot_mapping = context.kernels, context.batch.device.slot_mapping
        projected = lora.add("in_proj", hidden, context.ops.linear(hidden, self.in_proj, self.in_bias))
        queries = kernels.norm_and_cache_latent(
            projected, self.latent_norm, self.query_norm, context.ropes[self.rotary], slot_mapping, cache
        )
        if self.hadamards:
            size = self.spec.kv_lora_rank
            keys, latents = self._rotate(projected[:, size : size + self.spec.rope_dim], projected[:, :size])
            kernels.quantize_and_cache_latent(keys, latents, slot_mapping, cache)
        return queries

    def _up_projection(self, lora: LayerLora) -> _UpProjection:
        sizes, adapters = (self.spec.nope_dim, self.spec.value_dim), lora.matrices.get("kv_b_proj")
        if lora.unused is None or adapters is None:
            keys, values = self.kv_b_proj.split_with_sizes(sizes, 1)
            return _UpProjection(keys, values)
        widened = torch.cat([self.kv_b_proj, adapters.lora_b.view(*self.kv_b_proj.shape[:2], -1)], 2)
        keys, values = widened.split_with_sizes(sizes, 1)
        return _UpProjection(
            keys, values, adapters.lora_a, lora.unused.index_select(1, adapters.adapter_indices)
        )

    def _decode(
        self, queries: Tensor, cache: KVCache, up: _UpProjection, context: ForwardContext, output: Tensor
    ) -> None:
        tokens, rope_dim = slice(len(queries)), self.spec.rope_dim
        absorbed = torch.bmm(queries[..., rope_dim:].transpose(0, 1), up.keys).transpose(0, 1)
        rope_queries, absorbed = self._rotate(queries[..., :rope_dim], up.narrow(absorbed, tokens))
        latents = context.kernels.latent_attention(rope_queries, absorbed, cache, context.batch, self.params)
        if self.hadamards:
            latents = latents @ self.hadamards[1].T
        torch.bmm(up.widen(latents, tokens).transpose(0, 1), up.values.mT, out=output.transpose(0, 1))

    def _prefill(
        self,
        queries: Tensor,
        cache: KVCache,
        up: _UpProjection,
        run: PrefillRun,
        context: ForwardContext,
        output: Tensor,
    ) -> None:
        """Queries, keys and values are padded to one width. The values' padding gives unread outputs."""
        spec, width = self.spec, self.spec.expanded_dim
        rope_keys, latents = self._gather(cache, run.blocks)
        latents = up.widen(latents.view(len(run.blocks), BLOCK_TOKENS, -1), run.first_tokens).flatten(0, 1)
        for heads, batch in run.passes:
            count = heads.stop - heads.start
            padded = queries.new_empty(count, len(queries), width)
            keys, values = queries.new_empty(2, count, len(latents), width)
            if width > spec.head_dim:
                padded[..., spec.head_dim :] = keys[..., spec.head_dim :] = 0
            padded[..., : spec.head_dim] = queries[:, heads].transpose(0, 1)
            keys[..., : spec.rope_dim] = rope_keys
            shared = latents.expand(count, -1, -1)
            torch.bmm(shared, up.keys[heads].mT, out=keys[..., spec.rope_dim : spec.head_dim])
            torch.bmm(shared, up.values[heads].mT, out=values[..., : spec.value_dim])
            expanded = KVCache("FP16", *(half.view(-1, 1, BLOCK_TOKENS, width) for half in (keys, values)))
            mixed = context.kernels.paged_attention(padded.view(-1, 1, width), expanded, batch, self.params)
            output[:, heads] = mixed.view(padded.shape)[..., : spec.value_dim].transpose(0, 1)
            del padded, keys, values, expanded, mixed

    def _gather(self, cache: KVCache, blocks: Tensor) -> Sequence[Tensor]:
        """Returns the RoPE keys and the latents. Dequantizing takes much memory, so it goes in pieces."""
        dtype, step = self.kv_b_proj.dtype, mla_memory.DEQUANTIZED_TOKENS
        if not self.hadamards:
            return gather_kv(cache, blocks, dtype)
        halves = [each.new_empty(len(blocks) * BLOCK_TOKENS, len(each)) for each in self.hadamards]
        for start in range(0, len(blocks) * BLOCK_TOKENS, step):
            pieces = gather_kv(cache, blocks[start // BLOCK_TOKENS : (start + step) // BLOCK_TOKENS], dtype)
            for half, piece, hadamard in zip(halves, pieces, self.hadamards, strict=True):
                torch.mm(piece[0], hadamard.T, out=half[start : start + step])
        return halves

    def _rotate(self, rope_part: Tensor, latent_part: Tensor) -> tuple[Tensor, Tensor]:
        if not self.hadamards:
            return rope_part, latent_part
        return rope_part @ self.hadamards[0], latent_part @ self.hadamards[1]
