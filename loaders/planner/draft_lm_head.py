"""The 4-bit copy of `lm_head` that an MTP head drafts with.

Each draft token reads all of `lm_head`, which in floats is several times the size of the head's own layer.
Rounding often changes which token is first, so the copy only finds candidates, and the original ranks them.
"""

from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec
from loaders.models.weight_format import Formats, WeightFormat
from loaders.models.weights import Linear
from loaders.planner.matrix_memory import linear_bytes, matmul_scratch_bytes, segments
from loaders.settings.overrides import INT4_GROUP_SIZE

DRAFT_CANDIDATES = 32

_FORMAT = WeightFormat("int4", INT4_GROUP_SIZE, has_zeros=True)


def draft_lm_head(spec: ModelSpec, shard: Shard, runs_triton: bool) -> tuple[Linear, Formats] | None:
    """Returns None if the shard needs no copy. Without Triton, quantized weights are the slower ones."""
    if not (spec.mtp and runs_triton and shard.layers.stop == spec.num_layers):
        return None
    lm_head = spec.outer_weights(shard)["embed_tokens" if spec.tie_word_embeddings else "lm_head"]
    assert isinstance(lm_head, Linear)
    if any(weight_format for _, weight_format in segments(lm_head, spec.formats)):
        return None
    return lm_head._replace(stays_packed=True), ((lm_head.parts[0].module, _FORMAT),)


def draft_lm_head_bytes(lm_head: Linear, formats: Formats, tokens: int, itemsize: int) -> tuple[int, int]:
    """Returns the transient bytes of drafting for this many tokens, and the size of the copy."""
    # The logits may be padded in a second tensor, and each candidate's row is gathered.
    elements = tokens * (2 * lm_head.num_rows + DRAFT_CANDIDATES * (lm_head.columns.size + 16))
    scratch = matmul_scratch_bytes({"lm_head": lm_head}, formats, tokens, itemsize, runs_triton=True)
    return elements * itemsize + scratch, linear_bytes(lm_head, formats, itemsize)
