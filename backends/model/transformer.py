"""The forward pass of every architecture. One device is the case of one shard, whose group is itself."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat

import torch
from torch import Tensor
from torch.nn.functional import embedding

from backends.kernels.interface import Attention, Kernels, Norm, Rotation
from backends.links.group import Group
from backends.matrices.products import Products
from backends.model.adapters import Adaptation, Adapters
from backends.model.batch import Batch
from backends.model.cache import LayerCache, mixing_matrix
from backends.model.rope import Rotary
from backends.model.weights import LayerWeights, Weights
from loaders.model.architecture import Architecture
from loaders.planning.plan import Shard


class Transformer:
    def __init__(
        self,
        architecture: Architecture,
        stage_shards: list[Shard],
        weights: Weights,
        kernels: Kernels,
        products: Products,
        group: Group,
        on_layer: Callable[[], None],
    ) -> None:
        self.architecture = architecture
        self.shard = shard = stage_shards[group.rank]
        self.dtype, self.device = weights.dtype, weights.device
        self._vocabulary_sizes = [shard.vocabulary.size for shard in stage_shards]
        self._weights = weights
        self.adapters: Adapters | None = None
        self.kernels = kernels
        self._products = products
        self._group = group
        self._on_layer = on_layer
        self._activate = partial(kernels.act_and_mul, activation=architecture.activation)
        self._mixing = mixing_matrix(architecture.head_size).to(self.device, self.dtype)

        layers = range(shard.layers.start, shard.layers.stop)
        windowed = [layer in architecture.windowed_layers for layer in layers]
        scale = (architecture.score_divisor or architecture.head_size) ** -0.5
        self._attentions = [
            Attention(scale, architecture.window_tokens * is_windowed, architecture.score_cap)
            for is_windowed in windowed
        ]
        ropes = [architecture.rope, *filter(None, [architecture.windowed_rope])]
        self._rotaries = [Rotary(rope, architecture.head_size, self.device) for rope in ropes]

    def fuses_gate(self, rows: int) -> bool:
        layer = self._weights.layers[0]
        return layer.router is None and self._products.fuses_gate(rows, layer.gate_up)

    def embed(self, token_ids: Tensor) -> Tensor:
        assert self._weights.embedding is not None
        own_ids = token_ids - self.shard.vocabulary.start
        inside = own_ids.clamp(0, self.shard.vocabulary.size - 1)  # so no id can trip a device assertion
        hidden = embedding(inside, self._weights.embedding)
        if self._group.size > 1:
            hidden.masked_fill_((inside != own_ids)[:, None], 0)
        if self.architecture.family.scaled_embeddings:
            hidden *= self.architecture.hidden_size**0.5
        return self._group.sum(hidden)

    def run_layers(self, hidden: Tensor, batch: Batch, cache: list[LayerCache]) -> None:
        """Adds this stage's layers to the residual stream `hidden`, [rows, hidden_size], in place.

        The last stage finishes the step's logit rows, and may leave the others.
        """
        positions, lengths = batch.device.positions, batch.device.least_lengths
        interleaved, add_and_norm = self.architecture.family.interleaved_rope, self.kernels.add_and_norm
        rotations = [
            Rotation(each.table(positions, lengths), each.channels, interleaved) for each in self._rotaries
        ]
        whole, update, kept_rows = hidden, None, self._rows_worth_keeping(batch)
        adaptations: Iterator[Adaptation] = repeat(Adaptation())
        if self.adapters and batch.step.adapted:
            adaptations = self.adapters.for_rows(batch.device.mixes)
        for layer, attention, own_cache in zip(self._weights.layers, self._attentions, cache, strict=True):
            adaptation = next(adaptations)
            rotation = rotations[-1 if attention.window_tokens else 0]
            normed = add_and_norm(hidden, update, layer.attention_input)
            attended = self._attend(layer, adaptation, normed, rotation, attention, batch, own_cache)
            if kept_rows is not None and layer is self._weights.layers[-1]:
                if not len(kept_rows):
                    return
                hidden, normed, attended = hidden[kept_rows], normed[kept_rows], attended[kept_rows]
            update = self._products.linear(attended, layer.attention_output, layer.attention_output_bias)
            adaptation.add("attention_output", attended, update)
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
        is_last = self.shard.layers.stop == self.architecture.layers
        if (
            is_last
            and step.longest_prefill
            and not (step.pools or step.adapted)
            and 2 * step.logit_rows <= step.rows
        ):
            return batch.device.logit_rows[: step.logit_rows]
        return None

    def final_states(self, hidden: Tensor) -> Tensor:
        assert self._weights.final_norm is not None
        return self.kernels.add_and_norm(hidden, None, self._weights.final_norm)

    def logits(self, hidden: Tensor) -> Tensor | None:
        """[rows, vocab_size] on the stage's first rank; the others give their part and get None."""
        assert self._weights.head is not None
        normed = self.final_states(hidden)
        return self._group.join_columns(self._own_logits(normed, self._weights.head), self._vocabulary_sizes)

    def _own_logits(self, normed: Tensor, head: Tensor) -> Tensor:
        logits = self._products.linear(normed, head)
        if self.architecture.logit_scale != 1:
            logits *= self.architecture.logit_scale
        if cap := self.architecture.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def _joined(self, part: Tensor, norm: Norm | None) -> Tensor:
        whole = self._group.sum(part)
        return self.kernels.add_and_norm(whole, None, norm) if norm else whole

    def _attend(
        self,
        layer: LayerWeights,
        adaptation: Adaptation,
        normed: Tensor,
        rotation: Rotation,
        attention: Attention,
        batch: Batch,
        cache: LayerCache,
    ) -> Tensor:
        kernels, linear, slots = self.kernels, self._products.linear, batch.device.slots
        heads = linear(normed, layer.query_key_value, layer.query_key_value_bias)
        heads = adaptation.add("query_key_value", normed, heads).view(
            len(normed), -1, self.architecture.head_size
        )
        kernels.rope_and_cache(heads, layer.head_norm, rotation, slots, cache)
        if cache.format != "FP16":
            heads = heads @ self._mixing
            kernels.quantize_and_cache(heads, slots, cache)
        attended = kernels.attend(heads[:, : self.shard.heads.size], cache, batch, attention)
        if cache.format != "FP16":
            attended = attended @ self._mixing.T
        return attended.flatten(1)

    def _mlp(self, layer: LayerWeights, adaptation: Adaptation, normed: Tensor) -> Tensor:
        linear, experts = self._products.linear, self.architecture.experts
        if experts is None or layer.router is None:
            if "gate_up" not in adaptation.matrices and self._products.fuses_gate(len(normed), layer.gate_up):
                gated = self._products.gated(normed, layer.gate_up, self.architecture.activation)
            else:
                gated = self._activate(adaptation.add("gate_up", normed, linear(normed, layer.gate_up)))
            return adaptation.add("down", gated, linear(gated, layer.down))
        topk_weights, topk_ids = (
            linear(normed, layer.router).softmax(1, torch.float32).topk(experts.per_token)
        )
        if experts.renormalized:
            topk_weights /= topk_weights.sum(1, keepdim=True)
        return self._products.experts(
            normed, topk_ids, topk_weights, layer.gate_up, layer.down, self._activate
        )
