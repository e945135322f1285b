"""Multi-token prediction (MTP): Qwen's extra decoder layer, which drafts from the model's hidden states.

Its input at a position is that position's token and the model's hidden state at the position before. So its
keys and values depend on no later token, and a cached block is valid for every sequence that shares it. The
first position has no hidden state before it, and is never attended to.

The model's last hidden state is kept in the sequence's recurrent state slot, so snapshots include it.
"""

import dataclasses

import torch
from msgspec.structs import replace
from torch import Tensor

from backends.kernels.batch import Batch
from backends.kernels.interface import KVCache
from backends.layers.attention import Attention
from backends.layers.cache import ShardCache
from backends.layers.decoder import Transformer
from backends.layers.lora import LayerLora
from loaders.models.shard import Span
from loaders.planner.plan import EngineLimits


@dataclasses.dataclass(frozen=True)
class MtpCache(ShardCache):
    model_hidden: Tensor  # [state slots + 1, hidden]; NO_SLOT indexes the spare row
    draft_hidden: Tensor  # [rows, hidden]: the outputs of the last draft step


class MtpModel(Transformer):
    """A model of one layer, sharded like the last pipeline stage, whose embedding and LM head it shares."""

    def __init__(self, model: Transformer) -> None:
        spec, head = model.spec, model.weights.mtp
        assert spec.mtp and head
        self._head = head
        shards = [replace(shard, layers=Span(0, 1)) for shard in model.stage_shards]
        weights = dataclasses.replace(model.weights, layers=[head.layer], norm=head.norm, mtp=None)
        spec = replace(spec, layers=(spec.mtp,), mtp=None)
        super().__init__(spec, shards, weights, model.kernels, model.ops, model.tp_group, lambda: None)

    def allocate_cache(self, limits: EngineLimits, num_blocks: int) -> MtpCache:
        def zeros(rows: int) -> Tensor:
            return torch.zeros(rows, self.spec.hidden_size, dtype=self.dtype, device=self.device)

        layers = super().allocate_cache(limits, num_blocks).layers
        return MtpCache(layers, False, zeros(limits.state_slots + 1), zeros(limits.max_decode_tokens))

    def fill_cache(self, model_hidden: Tensor, batch: Batch, cache: ShardCache) -> None:
        """Follows a step of the model, whose normalized hidden states are given. It needs no attention."""
        layer, inputs, (kv_cache,) = self.weights.layers[0], batch.device, cache.layers
        assert (
            isinstance(cache, MtpCache)
            and isinstance(kv_cache, KVCache)
            and isinstance(layer.mixer, Attention)
        )
        sources, targets, starts = inputs.state_sources, inputs.state_targets, inputs.query_start_loc
        previous = model_hidden.roll(1, dims=0)
        # A draft token's source is written in this step, by the row before it.
        follows_row = (sources == targets.roll(1)) & (starts[:-1] > 0)
        saved = cache.model_hidden[sources]
        previous[starts[:-1]] = torch.where(follows_row[:, None], previous[starts[:-1]], saved)
        cache.model_hidden[targets] = model_hidden[starts[1:] - 1]
        for token, slot in batch.step.snapshots:
            cache.model_hidden[slot] = model_hidden[token - 1]
        del model_hidden

        hidden = self._combine(self.embed(inputs.token_ids), previous)
        normed = self.kernels.add_and_norm(hidden, None, layer.pre_mixer_norm)
        del hidden, previous
        layer.mixer.project_and_cache(normed, kv_cache, self.context(batch, cache), LayerLora())

    def forward(self, hidden: Tensor, batch: Batch, cache: ShardCache) -> None:
        """Runs a draft step. A row whose token is a draft goes on from the row that drafted it."""
        assert isinstance(cache, MtpCache)
        rows = batch.device.prev_sample_indices
        saved = cache.model_hidden[batch.device.state_sources]
        hidden.copy_(self._combine(hidden, torch.where(rows[:, None] >= 0, cache.draft_hidden[rows], saved)))
        super().forward(hidden, batch, cache)
        cache.draft_hidden[: len(hidden)] = self.final_norm(hidden)

    def _combine(self, embeddings: Tensor, previous_hidden: Tensor) -> Tensor:
        normalize, head = self.kernels.add_and_norm, self._head
        halves = (
            normalize(embeddings, None, head.embedding_norm),
            normalize(previous_hidden, None, head.hidden_norm),
        )
        return self.ops.linear(torch.cat(halves, dim=1), head.fc)
