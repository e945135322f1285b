"""The scratch memory of Gated DeltaNet and Mamba2. It follows a step's tokens, and not the prompt."""

from loaders.models.mixers import GatedDeltaNet, LinearAttention
from loaders.models.shard import Shard
from loaders.planner.plan import FLOAT32_BYTES

REFERENCE_CHUNK_TOKENS = 64  # The reference kernels' temporaries are those of one chunk.

_TABLE_BYTES = 48  # for each token, if it is a prefill, a segment and a tile of its own
_DELTA_NET_MATRIX_COLUMNS = 64  # two triangular matrices for each tile and head


def recurrent_scratch_bytes(
    mixer: LinearAttention, shard: Shard, tokens: int, itemsize: int, runs_triton: bool
) -> int:
    """The most that the layer's kernel holds at once, with its output and without its input."""
    (_, channels), (heads, key_dim, value_dim) = mixer.cache(shard)
    output_bytes, chunk = tokens * heads * value_dim * itemsize, REFERENCE_CHUNK_TOKENS
    if runs_triton:  # The convolution has an output, and each token and head two numbers for its decay.
        width = channels + (_DELTA_NET_MATRIX_COLUMNS * heads if isinstance(mixer, GatedDeltaNet) else 0)
        return output_bytes + tokens * (itemsize * width + 2 * FLOAT32_BYTES * heads + _TABLE_BYTES)
    chunk_width = (mixer.conv_width + 2) * channels + heads * (2 * key_dim + 6 * value_dim + 4 * chunk)
    return output_bytes + FLOAT32_BYTES * (chunk * chunk_width + heads * key_dim * value_dim)
