"""The memory that reading images takes on a replica's leader, which runs the image encoder."""

from loaders.devices.device import MIB, Device
from loaders.models.spec import ModelSpec
from loaders.models.vision.base import VisionSpec
from loaders.planner.plan import FLOAT32_BYTES

ENCODER_CACHE_BYTES = 512 * MIB  # of host memory, for the encoder's outputs
PREFETCHED_IMAGES = 4  # that are encoded ahead of a sequence's prefill

# The encoder has a CUDA stream of its own, and with it a cuBLAS workspace and a pool in torch's allocator.
_STREAM_BYTES = 192 * MIB


def vision_weights_bytes(spec: ModelSpec, itemsize: int) -> int:
    return spec.vision.num_parameters * itemsize if spec.vision else 0


def embedding_width(spec: ModelSpec) -> int:
    """The values that the encoder gives for one image token."""
    return spec.hidden_size * (1 + spec.vision.deepstack_layers) if spec.vision else 0


def vision_scratch_bytes(spec: ModelSpec, itemsize: int, device: Device) -> int:
    """Covers the largest image. The encoder runs beside the model's steps, so they share no scratch."""
    if not (vision := spec.vision):
        return 0
    outputs = 3 * vision.max_tokens * embedding_width(spec) * itemsize
    fixed = ENCODER_CACHE_BYTES if device.kind == "cpu" else _STREAM_BYTES
    return _tower_bytes(vision, itemsize) + outputs + fixed


def _tower_bytes(vision: VisionSpec, itemsize: int) -> int:
    """transformers' towers rotate queries and keys in float32, which takes about as much as their MLPs."""
    (hidden, intermediate, num_layers, patch_size), patches = vision.tower, vision.max_patches
    pixels = 6 * patch_size**2 * (FLOAT32_BYTES + itemsize)  # Qwen's towers take each pixel twice.
    sublayer = max(8 * hidden * FLOAT32_BYTES, 3 * intermediate * itemsize)
    total = patches * (pixels + 6 * hidden * itemsize + sublayer)
    if vision.has_dense_mask:  # with the aligned copy that torch makes of it
        total += 2 * patches**2 * itemsize
    if vision.keeps_hidden_states:
        total += patches * num_layers * hidden * itemsize
    return total
