"""The forward pass of every supported architecture. An unsplit model is a single shard."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, repeat

import torch
from torch import Tensor

from backends.distributed.groups import GroupCoordinator
from backends.kernels.batch import Batch
from backends.kernels.interface import Kernels, LinearOps, Norm
from backends.layers.attention import Attention
from backends.layers.cache import ShardCache, allocate_cache
from backends.layers.context import ForwardContext
from backends.layers.embedding import Embedding, PerLayerGate, PerLayerInputs
from backends.layers.linear_attention import LinearAttention
from backends.layers.lora import LayerLora, LoraStack
from backends.layers.mla import MLA
from backends.layers.mlp import MLP, MoE, ParallelMoE
from backends.layers.ngram_embedding import NgramEmbedding
from backends.layers.offload import ExpertCache
from backends.layers.residual import LaneNorm, ResidualStream
from backends.layers.vision import ImageInputs, ImageUploader
from backends.quantization.packed import Matrix
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec
from loaders.planner.plan import EngineLimits


@dataclass(frozen=True, kw_only=True)
class DecoderLayer:
    ngram: NgramEmbedding | None = None
    pre_mixer_norm: Norm | LaneNorm | None
    mixer: Attention | MLA | LinearAttention | None
    post_mixer_norm: Norm | None
    pre_ffn_norm: Norm | LaneNorm | None  # An FFN without it runs beside the mixer, on the same input.
    ffn: MLP | MoE | ParallelMoE | None
    post_ffn_norm: Norm | None
    per_layer_gate: PerLayerGate | None
    output_scalar: Tensor | None

    @cached_property
    def is_parallel(self) -> bool:
        return self.ffn is not None and self.pre_ffn_norm is None

    @cached_property
    def mixer_input_proj(self) -> Matrix | None:
        """The matrix that reads the output of `pre_mixer_norm`, or None if the FFN reads that too."""
        if not self.mixer or self.is_parallel:
            return None
        return self.mixer.qkv_proj if isinstance(self.mixer, Attention) else self.mixer.in_proj

    @cached_property
    def ffn_input_proj(self) -> Matrix | None:
        """The matrix that reads the output of `pre_ffn_norm`, or None if several do."""
        return self.ffn.gate_up_proj if isinstance(self.ffn, MLP) else None

    def feed_forward(self, stream: ResidualStream, context: ForwardContext, lora: LayerLora) -> Tensor:
        assert self.pre_ffn_norm
        normed = stream.read_for(self.pre_ffn_norm, self.ffn_input_proj, lora)
        if isinstance(self.ffn, MLP):
            return context.all_reduce(self.ffn.forward(normed, context, lora), self.post_ffn_norm)
        assert isinstance(normed, Tensor)
        if isinstance(self.ffn, MoE):
            return context.all_reduce(self.ffn.forward(normed, context, lora), self.post_ffn_norm)
        assert self.ffn and self.post_ffn_norm
        output = self.ffn.forward(normed, stream.total(), context, lora)
        return context.kernels.add_and_norm(output, None, self.post_ffn_norm)


@dataclass(frozen=True, kw_only=True)
class MtpHead:
    embedding_norm: Norm
    hidden_norm: Norm
    fc: Matrix  # [hidden, 2 * hidden], or with lanes [hidden, hidden] for each lane
    embedding_fc: Matrix | None = None  # with lanes
    layer: DecoderLayer
    norm: Norm | LaneNorm | None


@dataclass(frozen=True, kw_only=True)
class Weights:
    dtype: torch.dtype
    device: torch.device
    embed_tokens: Embedding | None
    per_layer_inputs: PerLayerInputs | None
    layers: list[DecoderLayer]
    norm: Norm | LaneNorm | None  # on the last stage
    lm_head: Matrix | None  # on the last stage
    mtp: MtpHead | None  # on the last stage
    expert_cache: ExpertCache | None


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
        self.stage_shards = stage_shards
        self.shard = stage_shards[tp_group.rank]
        self.dtype, self.device = weights.dtype, weights.device
        self.kernels = kernels
        self.loras: LoraStack | None = None
        self.weights = weights
        self.ops = ops
        self.tp_group = tp_group
        self._on_layer = on_layer
        self._vocab_sizes = [shard.vocab.size for shard in stage_shards]
        self._last_mixer = next((layer.mixer for layer in reversed(weights.layers) if layer.mixer), None)
        mixers = (layer.mixer for layer in weights.layers)
        self._rotaries = list(
            dict.fromkeys(mixer.rotary for mixer in mixers if isinstance(mixer, Attention | MLA))
        )

    def allocate_cache(self, limits: EngineLimits, num_blocks: int) -> ShardCache:
        return allocate_cache(self.spec, self.shard, limits, num_blocks, self.dtype, self.device)

    def embed(self, token_ids: Tensor) -> Tensor:
        assert self.weights.embed_tokens is not None
        return self.weights.embed_tokens.forward(token_ids, self.ops, self.tp_group)

    def embed_inputs(self, batch: Batch) -> Tensor:
        embeddings = self.embed(batch.device.token_ids)
        return images.embed(embeddings) if (images := self._images(batch)) else embeddings

    def forward(self, hidden: Tensor, batch: Batch, cache: ShardCache) -> None:
        """Runs this stage's layers on the residual stream `hidden`, [tokens, residual_size], in place.

        On the last stage, only the tokens whose logits are wanted are sure to be complete.
        """
        layers, context = self.weights.layers, self.context(batch, cache)
        loras: Iterator[LayerLora] = repeat(LayerLora())
        if self.loras and batch.step.has_lora:
            loras = self.loras.for_tokens(batch.device.lora_ids)
        layer_inputs = self._per_layer_inputs(hidden, context)
        stream, kept = ResidualStream(hidden, self.kernels, self.ops), self._tokens_to_finish(batch)
        vision = self.spec.vision
        deepstack_layers = min(vision.deepstack_layers, self.spec.num_layers - 1) if vision else 0
        for index, layer, layer_cache, lora, layer_input in zip(
            count(self.shard.layers.start), layers, cache.layers, loras, layer_inputs, strict=False
        ):
            if layer.ngram:
                layer.ngram.forward(stream.total(), cache.ngram_states[index], context)
            if mixer := layer.mixer:
                assert layer.pre_mixer_norm and layer_cache
                normed = stream.read_for(layer.pre_mixer_norm, layer.mixer_input_proj, lora)
                mixed = mixer.forward(normed, layer_cache, context, lora)
                if kept is not None and mixer is self._last_mixer:
                    if not len(kept):
                        return
                    stream.keep(kept)
                    mixed, normed = mixed[kept], normed[kept] if isinstance(normed, Tensor) else normed
                    layer_input = None if layer_input is None else layer_input[kept]
                update = mixer.project_output(mixed, self.ops, lora)
                del mixed
                if layer.is_parallel:
                    assert isinstance(normed, Tensor) and isinstance(layer.ffn, MLP | MoE)
                    update += layer.ffn.forward(normed, context, lora)
                stream.add(context.all_reduce(update, layer.post_mixer_norm))
                del normed, update
            if layer.pre_ffn_norm:
                stream.add(layer.feed_forward(stream, context, lora))
            if layer.per_layer_gate and layer_input is not None:
                stream.add(layer.per_layer_gate.forward(stream.total(), layer_input, context, lora))
            if layer.output_scalar is not None:
                stream.total().mul_(layer.output_scalar)
            if context.images and index < deepstack_layers:
                context.images.add_deepstack(stream.total(), index)
            self._on_layer()
        total = stream.total()
        if kept is not None:
            hidden[kept] = total

    def final_norm(self, hidden: Tensor) -> Tensor:
        assert self.weights.norm is not None
        return ResidualStream(hidden, self.kernels, self.ops).read(self.weights.norm)

    def hidden_for_mtp(self, hidden: Tensor) -> Tensor:
        """An MTP head drafts from the normalized hidden states, or from the lanes as they are."""
        return hidden if isinstance(self.weights.norm, LaneNorm) else self.final_norm(hidden)

    def compute_logits(self, hidden: Tensor) -> Tensor | None:
        """Returns [tokens, vocab_size] on the first rank of the stage, and None on the others."""
        # No variable holds the shard's logits, so `all_gather` can free them before it concatenates.
        return self.tp_group.all_gather(self._shard_logits(self.final_norm(hidden)), self._vocab_sizes)

    def fuses_activation(self, num_tokens: int) -> tuple[bool, ...]:
        """Says for each size of MLP whether a step of this many tokens fuses its activation."""
        return tuple(self.ops.fuses_activation(num_tokens, matrix) for matrix in self._gate_up_kinds)

    @cached_property
    def _gate_up_kinds(self) -> list[Matrix]:
        ffns = (layer.ffn for layer in self.weights.layers if layer.ffn)
        mlps = (ffn if isinstance(ffn, MLP) else ffn.mlp for ffn in ffns)
        matrices = (mlp.gate_up_proj for mlp in mlps if mlp)
        return list({(type(matrix), tuple(matrix.shape)): matrix for matrix in matrices}.values())

    def context(self, batch: Batch, cache: ShardCache) -> ForwardContext:
        inputs, window_batch = batch.device, batch.windowed if cache.has_window_pool else batch
        images = self._images(batch)
        positions = inputs.positions, inputs.rope_lengths, images.rope_offsets if images else None
        ropes = {rotary: rotary.table(*positions) for rotary in self._rotaries}
        return ForwardContext(self.kernels, self.ops, self.tp_group, batch, window_batch, ropes, images)

    def _images(self, batch: Batch) -> ImageInputs | None:
        if not (batch.step.images and self.spec.vision):
            return None
        return batch.derive(ImageUploader(self.spec.vision, self.dtype))

    def _per_layer_inputs(self, hidden: Tensor, context: ForwardContext) -> Iterable[Tensor | None]:
        if self.weights.per_layer_inputs is None:
            return repeat(None)
        embeddings = self.embed_inputs(context.batch) if self.shard.layers.start else hidden
        return self.weights.per_layer_inputs.forward(embeddings, context).unbind(1)

    def _tokens_to_finish(self, batch: Batch) -> Tensor | None:
        """Returns the tokens that need logits, which alone go on after the last mixer. None keeps all."""
        step, is_last_stage = batch.step, self.shard.layers.stop == self.spec.num_layers
        needs_all = step.wants_hidden_states or step.has_lora or self.weights.mtp
        if (
            is_last_stage
            and self._last_mixer
            and step.max_prefill_len
            and not needs_all
            and 2 * step.num_logits <= step.num_tokens
        ):
            return batch.device.logits_indices[: step.num_logits]
        return None

    def _shard_logits(self, normed: Tensor) -> Tensor:
        assert self.weights.lm_head is not None
        logits = self.ops.linear(normed, self.weights.lm_head)
        if self.spec.logit_scale != 1:
            logits *= self.spec.logit_scale
        if cap := self.spec.final_logit_softcapping:
            logits.div_(cap).tanh_().mul_(cap)
        return logits
