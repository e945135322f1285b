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
from torch.nn.functional import embedding, pad

from backends.kernels.batch import Batch
from backends.layers.attention import Attention
from backends.layers.cache import ShardCache
from backends.layers.decoder import Transformer
from backends.layers.mla import MLA
from backends.layers.residual import ResidualStream
from backends.protocol.transfers import PoolKind
from backends.quantization.loader import MatrixLoader
from backends.quantization.packed import Matrix
from loaders.models.shard import Span
from loaders.planner.draft_lm_head import DRAFT_CANDIDATES, draft_lm_head
from loaders.planner.plan import EngineLimits


@dataclasses.dataclass(frozen=True)
class MtpCache(ShardCache):
    # The hidden states to draft from: the model's for each state slot, then the head's own for each row of
    # its last step, and then a spare row for NO_SLOT.
    hidden: Tensor
    state_slots: int


class MtpModel(Transformer):
    """A model of one layer, sharded like the last pipeline stage.

    It shares that stage's embedding and LM head. With a cheaper copy of the head, it computes only the logits
    of the candidates that the copy finds, and gives all others minus infinity.
    """

    def __init__(self, model: Transformer, draft_lm_head: Matrix | None = None) -> None:
        spec, head = model.spec, model.weights.mtp
        assert spec.mtp and head
        self._head = head
        self.draft_lm_head = draft_lm_head
        self._residues = torch.arange(min(DRAFT_CANDIDATES, model.shard.vocab.size), device=model.device)
        shards = [replace(shard, layers=Span(0, 1)) for shard in model.stage_shards]
        weights = dataclasses.replace(model.weights, layers=[head.layer], norm=head.norm, mtp=None)
        spec = replace(spec, layers=(spec.mtp,), mtp=None)
        super().__init__(spec, shards, weights, model.kernels, model.ops, model.tp_group, lambda: None)

    @classmethod
    def load(cls, model: Transformer, matrices: MatrixLoader, runs_triton: bool) -> "MtpModel":
        stated = draft_lm_head(model.spec, model.shard, runs_triton)
        return cls(model, matrices.linear(*stated, prefix="") if stated else None)

    def allocate_cache(self, limits: EngineLimits, num_blocks: int) -> MtpCache:
        rows = limits.state_slots + limits.max_decode_tokens + 1
        hidden = torch.zeros(rows, self.spec.residual_size, dtype=self.dtype, device=self.device)
        cache = super().allocate_cache(limits, num_blocks)
        pools = [*cache.pools, (PoolKind.STATE, hidden[None, : limits.state_slots])]
        return MtpCache(cache.layers, False, pools, hidden, limits.state_slots)

    def fill_cache(self, model_hidden: Tensor, batch: Batch, cache: ShardCache) -> None:
        """Follows a step of the model, whose `hidden_for_mtp` is given. It needs no attention."""
        layer, inputs, (layer_cache,) = self.weights.layers[0], batch.device, cache.layers
        assert (
            isinstance(cache, MtpCache)
            and layer_cache
            and isinstance(layer.mixer, Attention | MLA)
            and layer.pre_mixer_norm
        )
        sources, targets, starts = inputs.state_sources, inputs.state_targets, inputs.query_start_loc
        previous = model_hidden.roll(1, dims=0)
        # A draft token's source is written in this step, by the row before it.
        follows_row = (sources == targets.roll(1)) & (starts[:-1] > 0)
        saved = cache.hidden[sources]
        previous[starts[:-1]] = torch.where(follows_row[:, None], previous[starts[:-1]], saved)
        cache.hidden[targets] = model_hidden[starts[1:] - 1]
        for token, slot in batch.step.snapshots:
            cache.hidden[slot] = model_hidden[token - 1]
        del model_hidden

        hidden = self._combine(self.embed_inputs(batch), previous)
        normed = ResidualStream(hidden, self.kernels, self.ops).read(layer.pre_mixer_norm)
        del hidden, previous
        layer.mixer.write_cache(normed, layer_cache, self.context(batch, cache))

    def forward(self, hidden: Tensor, batch: Batch, cache: ShardCache) -> None:
        """Runs a draft step, whose state sources are rows of `cache.hidden`."""
        assert isinstance(cache, MtpCache)
        embeddings = hidden[:, : self.spec.hidden_size].contiguous()  # Each lane has them.
        hidden.copy_(self._combine(embeddings, cache.hidden[batch.device.state_sources]))
        super().forward(hidden, batch, cache)
        cache.hidden[cache.state_slots : cache.state_slots + len(hidden)] = self.hidden_for_mtp(hidden)

    def _shard_logits(self, normed: Tensor) -> Tensor:
        """A candidate is the best of the ids with one residue. Unlike `topk`, that takes one reduction."""
        if self.draft_lm_head is None or not (count := len(self._residues)):
            return super()._shard_logits(normed)
        assert isinstance(self.weights.lm_head, Tensor)
        logits = padded = self.ops.linear(normed, self.draft_lm_head)
        if padding := -logits.shape[1] % count:
            padded = pad(logits, (0, padding), value=-torch.inf)
        candidates = self._residues.add(padded.view(len(logits), -1, count).argmax(1), alpha=count)
        del padded
        exact = torch.bmm(embedding(candidates, self.weights.lm_head), normed[:, :, None])
        return logits.fill_(-torch.inf).scatter_(1, candidates, exact[:, :, 0])

    def _combine(self, embeddings: Tensor, previous_hidden: Tensor) -> Tensor:
        normalize, head = self.kernels.add_and_norm, self._head
        embeddings = normalize(embeddings, None, head.embedding_norm)
        hidden = normalize(previous_hidden, None, head.hidden_norm)
        if head.embedding_fc is None:
            return self.ops.linear(torch.cat([embeddings, hidden], dim=1), head.fc)
        num_tokens, hidden_size = embeddings.shape
        lanes = self.ops.linear(hidden.view(-1, hidden_size), head.fc).view(num_tokens, -1, hidden_size)
        return lanes.add_(self.ops.linear(embeddings, head.embedding_fc)[:, None]).flatten(1)
