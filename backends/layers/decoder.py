"""The forward pass of every supported architecture. An unsplit model is a single shard."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat

import torch
from torch import Tensor
from torch.nn.functional import embedding

from backends.distributed.groups import GroupCoordinator
from backends.kernels.batch import Batch
from backends.kernels.interface import Kernels, KVCache, LinearOps, Norm
from backends.layers.attention import Attention
from backends.layers.lora import LayerLora, LoraStack
from backends.layers.mlp import MLP, MoE
from backends.layers.rope import RotaryEmbedding
from backends.quantization.packed import Matrix
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class DecoderLayer:
    """Each norm is named for its position, because transformers' names for them differ between families."""

    pre_attn_norm: Norm
    self_attn: Attention
    post_attn_norm: Norm | None = None
    pre_mlp_norm: Norm | None = None  # None if the MLP runs in parallel with attention, on the same input
    mlp: MLP | MoE
    post_mlp_norm: Norm | None = None


@dataclass(frozen=True)
class Weights:
    dtype: torch.dtype
    device: torch.device
    embed_tokens: Tensor | None  # on the first pipeline stage
    layers: list[DecoderLayer]
    norm: Norm | None  # on the last stage
    lm_head: Tensor | None  # on the last stage

    def matrices(self) -> Iterator[Matrix]:
        """Yields the matrices in the order in which a step multiplies by them."""
        for layer in self.layers:
            attention, mlp = layer.self_attn, layer.mlp
            yield from (attention.qkv_proj, attention.o_proj, mlp.gate_up_proj, mlp.down_proj)
        if self.lm_head is not None:
            yield self.lm_head


class Transformer:
    def __init__(
        self,
        spec: ModelSpec,
        stage_shards: list[Shard],
        weights: Weights,
        kernels: Kernels,
        ops: LinearOps,
        tp_group: GroupCoordinator,
        on_layer: Callable[[], None],
    ) -> None:
        self.spec = spec
        self.shard = stage_shards[tp_group.rank]
        self.dtype, self.device = weights.dtype, weights.device
        self.kernels = kernels
        self.loras: LoraStack | None = None
        self._weights = weights
        self._ops = ops
        self._tp_group = tp_group
        self._on_layer = on_layer
        self._vocab_sizes = [shard.vocab.size for shard in stage_shards]
        ropes, interleaved = filter(None, (spec.rope, spec.sliding_rope)), spec.family.interleaved_rope
        self._rotaries = [RotaryEmbedding(rope, spec.head_dim, interleaved, self.device) for rope in ropes]

    def embed(self, token_ids: Tensor) -> Tensor:
        assert self._weights.embed_tokens is not None
        local_ids = token_ids - self.shard.vocab.start
        clamped_ids = local_ids.clamp(0, self.shard.vocab.size - 1)  # no id may trip a device-side assertion
        hidden = embedding(clamped_ids, self._weights.embed_tokens)
        if self._tp_group.size > 1:
            hidden.masked_fill_((clamped_ids != local_ids)[:, None], 0)
        if self.spec.family.scaled_embeddings:
            hidden *= self.spec.hidden_size**0.5
        return self._tp_group.all_reduce(hidden)

    def forward(self, hidden: Tensor, batch: Batch, kv_caches: list[KVCache]) -> None:
        """Runs this stage's layers on the residual stream `hidden`, [tokens, hidden_size], in place.

        On the last stage, only the tokens whose logits are wanted are sure to be complete.
        """
        kernels, ops, layers, inputs = self.kernels, self._ops, self._weights.layers, batch.device
        ropes = [rotary.table(inputs.positions, inputs.rope_lengths) for rotary in self._rotaries]
        loras: Iterator[LayerLora] = repeat(LayerLora())
        if self.loras and batch.step.has_lora:
            loras = self.loras.for_tokens(inputs.lora_ids)
        # Each sublayer's `update` is added to the residual by the next norm, which saves a pass over both.
        residual, update, kept = hidden, None, self._tokens_to_finish(batch)
        for layer, cache in zip(layers, kv_caches, strict=True):
            lora, rope = next(loras), ropes[-1 if layer.self_attn.params.sliding_window else 0]
            normed = kernels.add_and_norm(residual, update, layer.pre_attn_norm)
            attn_output = layer.self_attn.forward(normed, batch, rope, cache, kernels, ops, lora)
            if kept is not None and layer is layers[-1]:
                if not len(kept):
                    return
                residual, normed, attn_output = residual[kept], normed[kept], attn_output[kept]
            update = layer.self_attn.project_output(attn_output, ops, lora)
            del attn_output
            if layer.pre_mlp_norm:
                update = self._all_reduce(update, layer.post_attn_norm)
                normed = kernels.add_and_norm(residual, update, layer.pre_mlp_norm)
                update = layer.mlp.forward(normed, kernels, ops, lora)
            else:
                update += layer.mlp.forward(normed, kernels, ops, lora)
            update = self._all_reduce(update, layer.post_mlp_norm)
            self._on_layer()
        assert update is not None
        residual += update
        if kept is not None:
            hidden[kept] = residual

    def final_norm(self, hidden: Tensor) -> Tensor:
        assert self._weights.norm is not None
        return self.kernels.add_and_norm(hidden, None, self._weights.norm)

    def compute_logits(self, hidden: Tensor) -> Tensor | None:
        """Returns [tokens, vocab_size] on the first rank of the stage, and None on the others."""
        # No variable holds the shard's logits, so `all_gather` can free them before it concatenates.
        return self._tp_group.all_gather(self._shard_logits(self.final_norm(hidden)), self._vocab_sizes)

    def fuses_activation(self, num_tokens: int) -> bool:
        mlp = self._weights.layers[0].mlp
        return isinstance(mlp, MLP) and self._ops.fuses_activation(num_tokens, mlp.gate_up_proj)

    def _tokens_to_finish(self, batch: Batch) -> Tensor | None:
        """Returns the tokens that need logits, which alone go on after the last attention. None keeps all."""
        step, is_last_stage = batch.step, self.shard.layers.stop == self.spec.num_layers
        needs_all = step.wants_hidden_states or step.has_lora
        if (
            is_last_stage
            and step.max_prefill_len
            and not needs_all
            and 2 * step.num_logits <= step.num_tokens
        ):
            return batch.device.logits_indices[: step.num_logits]
        return None

    def _all_reduce(self, partial_sum: Tensor, norm: Norm | None) -> Tensor:
        total = self._tp_group.all_reduce(partial_sum)
        return self.kernels.add_and_norm(total, None, norm) if norm else total

    def _shard_logits(self, normed: Tensor) -> Tensor:
        assert self._weights.lm_head is not None
        logits = self._ops.linear(normed, self._weights.lm_head)
        if self.spec.logit_scale != 1:
            logits *= self.spec.logit_scale
        if cap := self.spec.final_logit_softcapping:
            logits.div_(cap).tanh_().mul_(cap)
        return logits
