"""`ModelSpec`: what a model's forward pass computes, layer by layer, and the weights that it needs."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Literal

import msgspec
from msgspec.structs import replace

from loaders.models.ffn import FFN, Activation, MoE
from loaders.models.lora import LoraAdapter
from loaders.models.mixers import AnyAttention, Attention, LinearAttention, Mixer
from loaders.models.ngram_embedding import NgramEmbedding, ngram_table_role
from loaders.models.residual_lanes import ResidualLanes
from loaders.models.rope import Rope
from loaders.models.shard import Axis, Shard, Span
from loaders.models.vision import Vision
from loaders.models.weight_format import Formats
from loaders.models.weights import Linear, Part, Vector, Weights, with_prefix

EMBEDDING = "model.embed_tokens"
LM_HEAD = "lm_head"
MTP = "mtp."  # the prefix of the MTP head's names and roles
MTP_PROJECTIONS = f"{MTP}fc", f"{MTP}fc_hidden", f"{MTP}fc_embedding"  # A head has the first, or the others.

CacheFormat = Literal["FP16", "FP8", "Q8", "Q4"]  # FP16 means the model's dtype, whichever that is
# `sandwich` also normalizes the outputs of the mixer and the FFN. `parallel` gives both the same input.
NormLayout = Literal["sequential", "sandwich", "glm_sandwich", "parallel"]
OutputFormat = Literal["think", "harmony", "gemma4", "mistral", "cohere", "muse_glimmer"]

# Each norm's role is its position, because transformers' names for them differ between families.
_NORM_MODULES: Mapping[NormLayout, Mapping[str, str]] = {
    "parallel": {"pre_mixer_norm": "input_layernorm"},
    "sequential": {"pre_mixer_norm": "input_layernorm", "pre_ffn_norm": "post_attention_layernorm"},
    "sandwich": {
        "pre_mixer_norm": "input_layernorm",
        "post_mixer_norm": "post_attention_layernorm",
        "pre_ffn_norm": "pre_feedforward_layernorm",
        "post_ffn_norm": "post_feedforward_layernorm",
    },
    "glm_sandwich": {
        "pre_mixer_norm": "input_layernorm",
        "post_mixer_norm": "post_self_attn_layernorm",
        "pre_ffn_norm": "post_attention_layernorm",
        "post_ffn_norm": "post_mlp_layernorm",
    },
}


class Family(msgspec.Struct, frozen=True):
    """What a `model_type` implies and its config.json does not say. The defaults are Llama's."""

    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"  # rms_plus_one multiplies by 1 + weight
    plain_final_norm: bool = False  # The final norm multiplies by its weight, even with rms_plus_one.
    interleaved_rope: bool = False  # GPT-J style rather than NeoX style
    scaled_embeddings: bool = False  # multiplied by sqrt(hidden_size)
    normalized_embeddings: bool = False  # by an RMSNorm without a weight
    overflows_float16: bool = False
    # A tensor that stacks the experts alternates gate and up rows, and holds floats as [inputs, outputs].
    interleaved_experts: bool = False
    multimodal_type: str | None = None  # the model_type that has this language model as its text_config
    # Regular expressions and their replacements, which in turn change a standard name into the stored ones.
    renames: tuple[tuple[str, str], ...] = ()
    output_format: OutputFormat | None = None  # how the family marks its reasoning and tool calls
    end_tokens: tuple[str, ...] = ()  # They end a reply, even if the folder's JSON files leave them out.

    def norm_offset(self, role: str) -> int:
        """What is added to the stored weight of the norm with this role."""
        return int(self.norm == "rms_plus_one" and not (self.plain_final_norm and role == "norm"))


class PerLayerEmbedding(msgspec.Struct, frozen=True):
    """Gemma 4 E2B and E4B give each layer a small embedding of the token, which gates a last sublayer."""

    size: int
    activation: Activation

    def weights(self, hidden_size: int) -> Weights:
        """Every shard of a stage holds these whole, which saves an all-reduce."""
        gate, output = (
            Part.whole("per_layer_input_gate", self.size),
            Part.whole("per_layer_projection", hidden_size),
        )
        return {
            "per_layer_gate": Linear.of(hidden_size, gate._replace(sensitive=True)),
            "per_layer_proj": Linear.of(self.size, output._replace(sensitive=True)),
            "per_layer_norm": Vector.norm("post_per_layer_input_norm", hidden_size),
        }


class LayerSpec(msgspec.Struct, frozen=True, cache_hash=True):
    """A layer has a mixer, an FFN, or both."""

    mixer: Mixer | None
    ffn: FFN | None
    norm_layout: NormLayout = "sequential"
    per_layer_embedding: PerLayerEmbedding | None = None
    output_scalar: bool = False  # a stored number multiplies the residual stream after the layer
    lanes: ResidualLanes | None = None  # Their gates take the place of the norms. All layers have the same.
    ngram: NgramEmbedding | None = None  # It adds to the lanes before the mixer.
    formats: Formats = ()

    @property
    def sublayers(self) -> tuple[Mixer | FFN, ...]:
        return tuple(filter(None, (self.mixer, self.ffn)))

    def weights(self, hidden_size: int, shard: Shard) -> Weights:
        weights = self.lanes.layer_weights(hidden_size) if self.lanes else self._norm_weights(hidden_size)
        if self.ngram:
            weights |= self.ngram.weights(hidden_size)
        for sublayer in self.sublayers:
            weights |= sublayer.weights(hidden_size, shard)
        if self.per_layer_embedding:
            weights |= self.per_layer_embedding.weights(hidden_size)
        if self.output_scalar:
            weights["output_scalar"] = Vector.whole("layer_scalar", 1)
        return weights

    def final_norm_weights(self, prefix: str, hidden_size: int) -> Weights:
        """The norm that reads the residual stream if this is the last layer."""
        if self.lanes:
            return self.lanes.final_weights(prefix, hidden_size)
        return {"norm": Vector.norm(f"{prefix}norm", hidden_size)}

    def _norm_weights(self, hidden_size: int) -> Weights:
        return {
            role: Vector.norm(module, hidden_size)
            for role, module in _NORM_MODULES[self.norm_layout].items()
            if (self.ffn if role.endswith("_ffn_norm") else self.mixer)
        }


class ModelSpec(msgspec.Struct, frozen=True, dict=True):
    model_type: str
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    max_position_embeddings: int  # includes the extension by YaRN
    family: Family = Family()
    tie_word_embeddings: bool = False
    untied_by_checkpoint: bool = False  # config.json ties them, but the checkpoint has a different lm_head
    has_lm_head: bool = True  # A bare decoder only pools. It counts as tied, so that warm-up has logits.
    checkpoint_dtype: str = "bfloat16"
    has_wider_matrices: bool = False  # That dtype has 16 bits, but the stored matrices share no such dtype.
    norm_eps: float = 1e-5
    post_norm_eps: float | None = None  # set if the norms of the sublayers' outputs have their own
    final_logit_softcapping: float = 0.0  # 0 turns it off
    logit_scale: float = 1.0
    rope: Rope = Rope()
    sliding_rope: Rope | None = None  # set if the sliding layers have their own RoPE
    # The layer of the multi-token prediction head, if that drafts. `outer_weights` includes it.
    mtp: LayerSpec | None = None
    vision: Vision | None = None  # set if it reads images
    formats: Formats = ()  # of the outer weights

    cache_format: CacheFormat = "FP16"
    fp8_activations: bool = False  # FP8 weights take FP8 inputs on a GPU that can multiply those
    keeps_16_bits: bool = False  # A float32 model on CPUs widens its matrices only as it multiplies.
    loras: tuple[LoraAdapter, ...] = ()
    draft: "ModelSpec | None" = None  # Each replica's leader holds all of it, and it shares the block tables.

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def residual_size(self) -> int:
        """The width of the residual stream, which is what one pipeline stage sends to the next."""
        lanes = self.layers[0].lanes
        return self.hidden_size * (lanes.count if lanes else 1)

    @property
    def full_shard(self) -> Shard:
        return Shard(Span(0, self.num_layers), Span(0, self.vocab_size))

    def is_leader(self, shard: Shard) -> bool:
        """The leader is the first shard of the last pipeline stage."""
        return shard.layers.stop == self.num_layers and shard.vocab.start == 0

    def reads_image_embeddings(self, shard: Shard) -> bool:
        """Beside the first stage, deepstack layers, per-layer embeddings and the MTP head need them."""
        if not self.vision:
            return False
        embeds_again = self.layers[0].per_layer_embedding or (
            self.mtp and shard.layers.stop == self.num_layers
        )
        return bool(embeds_again) or shard.layers.start < max(1, self.vision.deepstack_layers)

    def layer_counts(self, span: Span) -> Counter[LayerSpec]:
        """A model has few kinds of layer, so a sum over kinds is much cheaper than one over layers."""
        return Counter(self.layers[span.start : span.stop])

    def map_layers(self, change: Callable[[LayerSpec], LayerSpec]) -> "ModelSpec":
        changed = {layer: change(layer) for layer in set(self.layers)}
        return replace(self, layers=tuple(changed[layer] for layer in self.layers))

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        layers = filter(None, (*self.layers, self.mtp))
        sublayers = (sublayer for layer in layers for sublayer in layer.sublayers)
        return tuple(dict.fromkeys(axis for sublayer in sublayers for axis in sublayer.axes))

    @cached_property
    def attention(self) -> AnyAttention:
        """The attention that `rope` belongs to: the first full layer's, or else the first sliding one's."""
        mixers = (layer.mixer for layer in self.layers if isinstance(layer.mixer, AnyAttention))
        return min(mixers, key=lambda mixer: mixer.sliding_window)

    @cached_property
    def moe(self) -> MoE | None:
        return next((layer.ffn for layer in self.layers if isinstance(layer.ffn, MoE)), None)

    @cached_property
    def sliding_window(self) -> int:
        """All sliding layers have this window. It is 0 if there are none."""
        mixers = (layer.mixer for layer in self.layers if isinstance(layer.mixer, AnyAttention))
        return max(mixer.sliding_window for mixer in mixers)

    @cached_property
    def has_recurrent_layers(self) -> bool:
        return any(isinstance(layer.mixer, LinearAttention) for layer in self.layers)

    @property
    def has_state(self) -> bool:
        """Whether a sequence needs a state slot. An MTP head keeps the last hidden state in one."""
        return self.has_recurrent_layers or self.mtp is not None

    @cached_property
    def max_pipeline_stages(self) -> int:
        """Layers that share a KV cache must be in one stage, so none may begin after the first of them."""
        mixers = [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]
        sources = (mixer.kv_source_layer for mixer in mixers if mixer.kv_source_layer is not None)
        return min(sources, default=self.num_layers - 1) + 1

    def outer_weights(self, shard: Shard) -> Weights:
        """Returns the weights outside the layers, under their full names.

        Where a tied model has `embed_tokens` and no `lm_head`, that table also gives the logits.
        """
        hidden, layers, weights = self.hidden_size, shard.layers, Weights()
        is_last, per_layer = layers.stop == self.num_layers, self.layers[0].per_layer_embedding
        table = Linear.of(hidden, Part(EMBEDDING, self.vocab_size, (shard.vocab,)))._replace(is_table=True)
        # Per-layer embeddings are computed from the token's embedding, in every stage.
        if layers.start == 0 or per_layer or (is_last and (self.tie_word_embeddings or self.mtp)):
            weights["embed_tokens"] = table
        if per_layer:
            width, own = self.num_layers * per_layer.size, layers.times(per_layer.size)
            rows = Part("model.embed_tokens_per_layer", self.vocab_size, (shard.vocab,))
            projection = Part("model.per_layer_model_projection", width, (own,))
            weights["per_layer_table"] = Linear((rows,), own, width, is_table=True)
            weights["per_layer_model_proj"] = Linear.of(hidden, projection, stays_packed=False)
            weights["per_layer_model_norm"] = Vector.norm("model.per_layer_projection_norm", per_layer.size)
        for index in range(layers.start, layers.stop):
            if ngram := self.layers[index].ngram:
                weights[ngram_table_role(index)] = ngram.table(index, shard.vocab, self.vocab_size)
        if is_last:
            weights |= self.layers[-1].final_norm_weights("model.", hidden)
            if not self.tie_word_embeddings:
                head = Part(LM_HEAD, self.vocab_size, (shard.vocab,), sensitive=True)
                weights["lm_head"] = Linear.of(hidden, head)
            if self.mtp:
                weights |= _mtp_weights(self.mtp, hidden, shard)
        return weights


def _mtp_weights(layer: LayerSpec, hidden_size: int, shard: Shard) -> Weights:
    own: Weights = {"embedding_norm": Vector.norm("pre_fc_norm_embedding", hidden_size)}
    if layer.lanes:
        own |= layer.lanes.mtp_weights(hidden_size)
    else:
        own["hidden_norm"] = Vector.norm("pre_fc_norm_hidden", hidden_size)
        own["fc"] = Linear.of(2 * hidden_size, Part.whole("fc", hidden_size)._replace(sensitive=True))
    own |= layer.final_norm_weights("", hidden_size)
    return with_prefix(own, MTP, MTP) | with_prefix(layer.weights(hidden_size, shard), MTP, f"{MTP}layers.0.")
