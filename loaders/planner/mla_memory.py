"""The scratch memory of multi-head latent attention (MLA), whose prefill expands its context head by head."""

from loaders.devices.device import MIB
from loaders.models.mixers import MLA
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec
from loaders.planner.attention_memory import AttentionLoad
from loaders.planner.plan import EngineLimits, round_up_to_blocks

EXPANDED_BYTES = 256 * MIB  # of keys and values at one time, unless one head of one context takes more
DEQUANTIZED_TOKENS = 8192  # of a quantized cache at one time

_STEP_INPUT_BYTES = 64  # for each pair of a token and a head, in the batch that attends to them
_DEQUANTIZING_BYTES = 10  # for each element: its code, two unpacked halves, and two float32 copies


def mla_step_bytes(mla: MLA, shard: Shard, tokens: int, itemsize: int, load: AttentionLoad) -> int:
    """Counts the projections of a step's tokens, and what its decodes hold in the latent space."""
    heads, latent = mla.heads(shard).size, mla.kv_lora_rank
    width = 2 * (latent + mla.rope_dim + mla.q_lora_rank) + heads * (mla.head_dim + mla.value_dim)
    partials = load._replace(prefill_partials=0).scratch_bytes(heads, latent)
    return itemsize * (tokens * width + 4 * load.decodes * heads * latent) + partials


def mla_prefill_bytes(spec: ModelSpec, shard: Shard, limits: EngineLimits, itemsize: int) -> int:
    """Counts the largest pass of `ExpandedPrefill`. It is 0 for a model without MLA."""
    mla = spec.attention
    if not isinstance(mla, MLA) or not (heads := mla.heads(shard).size):
        return 0
    head_bytes, longest = 2 * mla.expanded_dim * itemsize, round_up_to_blocks(limits.max_seq_len)
    contexts = longest * max(2, limits.max_batch_size)  # Guidance has two contexts.
    gathered = min(contexts, max(longest, EXPANDED_BYTES // (heads * head_bytes)))
    expanded = min(heads * gathered * head_bytes, max(EXPANDED_BYTES, longest * head_bytes))
    width = mla.kv_lora_rank + mla.rope_dim
    if spec.cache_format != "FP16":  # This is over before anything is expanded.
        expanded = max(expanded, min(gathered, DEQUANTIZED_TOKENS) * width * _DEQUANTIZING_BYTES)
    rows = heads * limits.max_step_tokens
    partials = AttentionLoad.of(limits, rows)._replace(decodes=0).scratch_bytes(1, mla.expanded_dim)
    latents = gathered * width * itemsize * (3 if spec.loras else 1)  # LoRA widens them by its ranks.
    return latents + expanded + rows * (head_bytes + _STEP_INPUT_BYTES) + partials
