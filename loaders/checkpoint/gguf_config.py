"""Derives a `ModelSpec` from a GGUF file's metadata, as its tensors correct it."""

from msgspec.structs import replace

from loaders.checkpoint.gguf_architectures import ARCHITECTURES, FREQ_FACTORS, common_config
from loaders.checkpoint.gguf_file import GgufModel
from loaders.checkpoint.gguf_keys import GgufKeys
from loaders.checkpoint.gguf_tensors import GgufTensors
from loaders.errors import ModelFolderError
from loaders.models.families import spec_from_config
from loaders.models.mixers import Attention, GatedDeltaNet
from loaders.models.spec import LayerSpec, ModelSpec


def read_gguf_spec(model: GgufModel, with_mtp: bool = False) -> ModelSpec:
    architecture = _read_architecture(model)
    keys = model.read_keys(f"{architecture}.", GgufKeys)
    if keys.pooling_type or not keys.causal:
        raise ModelFolderError(
            f"{model.name} is an embedding model or a reranker, which gpuloom does not read from GGUF. "
            "Name its Hugging Face repository."
        )
    try:
        if not (keys.rms_epsilon or keys.layer_norm_epsilon):
            raise ValueError("it lacks attention.layer_norm_rms_epsilon")
        config = common_config(model, keys) | ARCHITECTURES[architecture](model, keys)
        spec = spec_from_config(config, with_mtp and keys.nextn_predict_layers > 0)
        if spec.rope.rope_type != "proportional":
            spec = _with_freq_factors(spec, model.rope_factors.get(FREQ_FACTORS, ()))
        spec = spec.map_layers(lambda layer: _with_stored_hash(keys, layer, config["vocab_size"]))
    except ValueError as error:
        raise ModelFolderError(f"{model.name} has metadata that gpuloom cannot run: {error}.") from None
    if spec.family.norm == "rms_plus_one":  # The converter has added the 1.
        spec = replace(spec, family=replace(spec.family, norm="rms"))
    spec = spec.map_layers(lambda layer: _as_stored(model, layer))
    spec = replace(spec, mtp=spec.mtp and _as_stored(model, spec.mtp))
    return GgufTensors(model, spec).with_stored_formats()


def _read_architecture(model: GgufModel) -> str:
    architecture, kind = model.metadata.get("general.architecture"), model.metadata.get("general.type")
    if architecture == "clip" or kind in ("mmproj", "adapter", "imatrix"):
        what = {"adapter": "a LoRA adapter", "imatrix": "an importance matrix"}.get(
            str(kind), "an image encoder"
        )
        raise ModelFolderError(
            f"{model.name} is {what}, and not a language model. Name the model's own file."
        )
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise ModelFolderError(
            f"{model.name} has the architecture {architecture!r:.100}, which gpuloom cannot run. "
            f"From GGUF it runs: {', '.join(sorted(ARCHITECTURES))}."
        )
    if "prism.hadamard.version" in model.metadata:
        raise ModelFolderError(f"{model.name} has Hadamard-rotated weights, which gpuloom does not read.")
    return architecture


def _as_stored(model: GgufModel, layer: LayerSpec) -> LayerSpec:
    """Only the tensors tell of biases, and of whether Qwen3-Next's input projections were taken apart."""

    def has(tensor: str) -> bool:
        return f"blk.0.{tensor}" in model.tensors

    if layer.lanes:
        layer = replace(layer, lanes=replace(layer.lanes, fused_on_disk=True))
    if isinstance(layer.mixer, Attention):
        qkv_bias, o_proj_bias = has("attn_q.bias") or has("attn_qkv.bias"), has("attn_output.bias")
        mixer = replace(layer.mixer, qkv_bias=qkv_bias, o_proj_bias=o_proj_bias)
        if mixer.indexer:
            mixer = replace(mixer, indexer=replace(mixer.indexer, fused_on_disk=False))
        if mixer.qk_norm == "unweighted":  # The converter gives it weights.
            mixer = replace(mixer, qk_norm="shared")
        return replace(layer, mixer=mixer)
    if isinstance(layer.mixer, GatedDeltaNet):
        return replace(layer, mixer=replace(layer.mixer, fused_on_disk=has("ssm_in.weight")))
    return layer


def _with_stored_hash(keys: GgufKeys, layer: LayerSpec, vocab_size: int) -> LayerSpec:
    """The file has the multipliers of an n-gram hash, and not their seed."""
    if not layer.ngram:
        return layer
    if layer.ngram.head_rows != tuple(keys.ngram_head_rows):
        raise ValueError("ple.head_vocab_sizes must be consecutive primes, one for each head")
    if not all(0 < multiplier * vocab_size < 2**63 for multiplier in keys.ngram_multipliers):
        raise ValueError("ple.layer_multipliers must be positive, and not overflow with any token id")
    return replace(layer, ngram=replace(layer.ngram, multipliers=tuple(keys.ngram_multipliers)))


def _with_freq_factors(spec: ModelSpec, factors: tuple[float, ...]) -> ModelSpec:
    """Llama 3's RoPE scaling is stored only as its result."""
    count = spec.rope.rotary_dim(spec.attention.head_dim) // 2
    if factors and (len(factors) != count or not all(factor > 0 for factor in factors)):
        raise ValueError(f"{FREQ_FACTORS} must have {count} positive numbers")
    return replace(spec, rope=replace(spec.rope, freq_factors=factors))
