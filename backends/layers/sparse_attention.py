"""Sparse attention, in which each token attends only to the keys that a small indexer chooses for it."""

from dataclasses import dataclass

from torch import Tensor

from backends.kernels.interface import IndexedCache, LinearInput, Norm
from backends.layers.attention import Attention
from backends.layers.cache import LayerCache
from backends.layers.context import ForwardContext
from backends.layers.lora import LayerLora
from backends.quantization.packed import Matrix
from loaders.models.indexer import Indexer


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Attention):
    indexer: Indexer
    index_proj: Matrix  # the indexer's query heads, and then its key
    index_norm: Norm  # the queries' weight, and then the key's

    def forward(
        self, hidden: LinearInput, cache: LayerCache, context: ForwardContext, lora: LayerLora
    ) -> Tensor:
        assert isinstance(cache, IndexedCache)
        kernels, batch, params = context.kernels, context.batch, self.params
        index_queries = self._index(hidden, cache, context)
        # A step of decodes may run in a CUDA graph, so only one with a prefill can go by its lengths.
        if batch.step.max_prefill_len and batch.host.seq_lens.max() <= self.indexer.max_keys:
            return super().forward(hidden, cache.kv, context, lora)
        selection = kernels.select_keys(index_queries, cache, self.indexer, params.first_position, batch)
        queries, gates = self.project_and_cache(hidden, cache.kv, context, lora)
        return self.finish(
            kernels.sparse_attention(queries, cache.kv, selection, params.scale), gates, context
        )

    def write_cache(self, hidden: LinearInput, cache: LayerCache, context: ForwardContext) -> None:
        assert isinstance(cache, IndexedCache)
        self._index(hidden, cache, context)
        super().write_cache(hidden, cache.kv, context)

    def _index(self, hidden: LinearInput, cache: IndexedCache, context: ForwardContext) -> Tensor:
        """Writes the tokens to the indexer's cache, and returns their queries."""
        projected = context.ops.linear(hidden, self.index_proj).view(len(hidden), -1, self.indexer.head_dim)
        rope, slot_mapping = context.ropes[self.rotary], context.batch.device.slot_mapping
        return context.kernels.index_tokens(projected, self.index_norm, rope, slot_mapping, cache.groups)
