"""The forward pass of every architecture. One device is the case of one shard, whose group is itself."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat

import torch
from torch import Tensor
from torch.nn.functional import embedding

from backends.distributed.groups import GroupCoordinator
from backends.kernels.batch import Batch
from backends.kernels.interface import AttentionParams, Kernels, KVCache, Norm, RopeTable
from backends.kernels.linear import LinearOps
from backends.layers.attention import mixing_matrix
from backends.layers.lora import Adaptation, Adapters
from backends.layers.rope import Rotary
from backends.layers.weights import LayerWeights, Weights
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec


class Transformer:
    def __init__(
        self,
        spec: ModelSpec,
        stage_shards: list[Shard],
        weights: Weights,
        kernels: Kernels,
        products: LinearOps,
        group: GroupCoordinator,
        on_layer: Callable[[], None],
    ) -> None:
        self.spec = spec
        self.shard = shard = stage_shards[group.rank]
        self.dtype, self.device = weights.dtype, weights.device
        self._vocabulary_sizes = [shard.vocab.size for shard in stage_shards]
        self._weights = weights
        self.loras: Adapters | None = None
        self.kernels = kernels
        self._products = products
        self._group = group
        self._on_layer = on_layer
        self._activate = partial(kernels.act_and_mul, activation=spec.hidden_act)
        self._mixing = mixing_matrix(spec.head_dim).to(self.device, self.dtype)

        layers = range(shard.layers.start, shard.layers.stop)
        windowed = [layer in spec.sliding_layers for layer in layers]
        scale = (spec.query_pre_attn_scalar or spec.head_dim) ** -0.5
        self._attentions = [
            AttentionParams(scale, spec.sliding_window * is_windowed, spec.attn_logit_softcapping)
            for is_windowed in windowed
        ]
        ropes = [spec.rope, *filter(None, [spec.sliding_rope])]
        self._rotaries = [Rotary(rope, spec.head_dim, self.device) for rope in ropes]

    def fuses_activation(self, rows: int) -> bool:
        layer = self._weights.layers[0]
        return layer.router is None and self._products.fuses_activation(rows, layer.gate_up)

    def embed(self, token_ids: Tensor) -> Tensor:
        assert self._weights.embedding is not None
        own_ids = token_ids - self.shard.vocab.start
        inside = own_ids.clamp(0, self.shard.vocab.size - 1)  # so no id can trip a device assertion
        hidden = embedding(inside, self._weights.embedding)
        if self._group.size > 1:
            hidden.masked_fill_((inside != own_ids)[:, None], 0)
        if self.spec.family.scaled_embeddings:
            hidden *= self.spec.hidden_size**0.5
        return self._group.all_reduce(hidden)

    def forward(self, hidden: Tensor, batch: Batch, cache: list[KVCache]) -> None:
        """Adds this stage's layers to the residual stream `hidden`, [rows, hidden_size], in place.

        The last stage finishes the step's logit rows, and may leave the others.
        """
        positions, lengths = batch.device.positions, batch.device.rope_lengths
        interleaved, add_and_norm = self.spec.family.interleaved_rope, self.kernels.add_and_norm
        rotations = [
            RopeTable(each.table(positions, lengths), each.channels, interleaved) for each in self._rotaries
        ]
        whole, update, kept_rows = hidden, None, self._rows_worth_keeping(batch)
        adaptations: Iterator[Adaptation] = repeat(Adaptation())
        if self.loras and batch.step.has_lora:
            adaptations = self.loras.for_rows(batch.device.lora_ids)
        for layer, attention, own_cache in zip(self._weights.layers, self._attentions, cache, strict=True):
            adaptation = next(adaptations)
            rotation = rotations[-1 if attention.sliding_window else 0]
            normed = add_and_norm(hidden, update, layer.attention_input)
            attended = self._attend(layer, adaptation, normed, rotation, attention, batch, own_cache)
            if kept_rows is not None and layer is self._weights.layers[-1]:
                if not len(kept_rows):
                    return
                hidden, normed, attended = hidden[kept_rows], normed[kept_rows], attended[kept_rows]
            update = self._products.linear(attended, layer.attention_output, layer.attention_output_bias)
            adaptation.add("o_proj", attended, update)
            del attended
            if layer.mlp_input:
                normed = add_and_norm(hidden, self._joined(update, layer.attention_result), layer.mlp_input)
                update = self._mlp(layer, adaptation, normed)
            else:
                update += self._mlp(layer, adaptation, normed)
            update = self._joined(update, layer.mlp_result)
            self._on_layer()
        assert update is not None
        hidden += update
        if kept_rows is not None:
            whole[kept_rows] = hidden

    def _rows_worth_keeping(self, batch: Batch) -> Tensor | None:
        """Past the last layer's attention, a row matters only for its logits. Of a prompt, one row does."""
        step = batch.step
        is_last = self.shard.layers.stop == self.spec.num_layers
        if (
            is_last
            and step.max_prefill_len
            and not (step.wants_hidden_states or step.has_lora)
            and 2 * step.num_logits <= step.num_tokens
        ):
            return batch.device.logits_indices[: step.num_logits]
        return None

    def final_norm(self, hidden: Tensor) -> Tensor:
        assert self._weights.final_norm is not None
        return self.kernels.add_and_norm(hidden, None, self._weights.final_norm)

    def compute_logits(self, hidden: Tensor) -> Tensor | None:
        """[rows, vocab_size] on the stage's first rank; the others give their part and get None."""
        assert self._weights.head is not None
        normed = self.final_norm(hidden)
        return self._group.all_gather(self._own_logits(normed, self._weights.head), self._vocabulary_sizes)

    def _own_logits(self, normed: Tensor, head: Tensor) -> Tensor:
        logits = self._products.linear(normed, head)
        if self.spec.logit_scale != 1:
            logits *= self.spec.logit_scale
        if cap := self.spec.final_logit_softcapping:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def _joined(self, part: Tensor, norm: Norm | None) -> Tensor:
        whole = self._group.all_reduce(part)
        return self.kernels.add_and_norm(whole, None, norm) if norm else whole

    def _attend(
        self,
        layer: LayerWeights,
        adaptation: Adaptation,
        normed: Tensor,
        rotation: RopeTable,
        attention: AttentionParams,
        batch: Batch,
        cache: KVCache,
    ) -> Tensor:
        kernels, linear, slots = self.kernels, self._products.linear, batch.device.slot_mapping
        heads = linear(normed, layer.query_key_value, layer.query_key_value_bias)
        heads = adaptation.add("qkv_proj", normed, heads).view(len(normed), -1, self.spec.head_dim)
        kernels.rope_and_cache(heads, layer.head_norm, rotation, slots, cache)
        if cache.format != "FP16":
            heads = heads @ self._mixing
            kernels.quantize_and_cache(heads, slots, cache)
        attended = kernels.paged_attention(heads[:, : self.shard.heads.size], cache, batch, attention)
        if cache.format != "FP16":
            attended = attended @ self._mixing.T
        return attended.flatten(1)

    def _mlp(self, layer: LayerWeights, adaptation: Adaptation, normed: Tensor) -> Tensor:
        linear, experts = self._products.linear, self.spec.experts
        if experts is None or layer.router is None:
            if "gate_up_proj" not in adaptation.matrices and self._products.fuses_activation(
                len(normed), layer.gate_up
            ):
                gated = self._products.gated(normed, layer.gate_up, self.spec.hidden_act)
            else:
                gated = self._activate(adaptation.add("gate_up_proj", normed, linear(normed, layer.gate_up)))
            return adaptation.add("down_proj", gated, linear(gated, layer.down))
        topk_weights, topk_ids = linear(normed, layer.router).softmax(1, torch.float32).topk(experts.top_k)
        if experts.renormalize:
            topk_weights /= topk_weights.sum(1, keepdim=True)
        return self._products.experts(
            normed, topk_ids, topk_weights, layer.gate_up, layer.down, self._activate
        )
