"""The most memory that an embedding model or a reranker takes under sentence-transformers."""

from loaders.devices.device import MIB, Device
from loaders.planner.memory import ALLOCATOR_SLACK_BYTES
from loaders.sources.encoder import EncoderSpec

LATE_KERNELS_BYTES = 96 * MIB  # torch loads its own kernels on first use

_MASK_BYTES_PER_PAIR = 16  # a full and a sliding mask, each as booleans and as floats
_SCORE_BYTES_PER_PAIR = 16  # for each head: float32 scores, a position bias, their sum and its softmax

# Any other family is assumed to materialize its attention scores.
_FUSED_ATTENTION = (
    *("bert", "camembert", "distilbert", "modernbert", "roberta", "xlm-roberta"),
    *("gemma3_text", "llama", "mistral", "qwen2", "qwen3"),
)


def encoder_bytes(spec: EncoderSpec, device: Device) -> int:
    """On a CPU, the interpreter and its libraries are not counted, just as for a language model."""
    tensors = spec.weights_bytes + _activations_bytes(spec, device)
    return tensors if device.kind == "cpu" else tensors + ALLOCATOR_SLACK_BYTES + outside_torch_bytes(device)


def outside_torch_bytes(device: Device) -> int:
    return device.generation.context_mib * MIB + LATE_KERNELS_BYTES


def _activations_bytes(spec: EncoderSpec, device: Device) -> int:
    """Counts one layer's activations in float32, since norms and pooling upcast to that."""
    width = 3 * spec.intermediate_size + 6 * spec.hidden_size + 6 * spec.num_heads * spec.head_dim
    # On a GPU, only FlashAttention fuses grouped-query attention, and it needs Ampere and a 16-bit dtype.
    has_flash = device.kind == "cpu" or (device.generation.has_bfloat16 and spec.dtype != "float32")
    needs_flash = spec.num_kv_heads != spec.num_heads or spec.dtype == "bfloat16"
    is_fused = spec.family in _FUSED_ATTENTION and (has_flash or not needs_flash)
    pair_bytes = _MASK_BYTES_PER_PAIR + (0 if is_fused else spec.num_heads * _SCORE_BYTES_PER_PAIR)
    return spec.batch_tokens * (4 * width + spec.max_tokens * pair_bytes)
