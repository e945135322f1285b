"""The bytes that a shard takes on its device. The engine sizes its buffers with the same constants."""

from collections.abc import Mapping
from itertools import zip_longest

from loaders.devices.device import MIB, Device
from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.models.tensors import ROLES, matrix_slice, norm_modules, num_matrices
from loaders.models.weight_format import Role
from loaders.planner.matrix_memory import matmul_scratch_bytes, matrix_bytes
from loaders.planner.plan import Dtype, EngineLimits, blocks_for

LOGITS_CHUNK_TOKENS = 256  # tokens whose logits exist at one time
SAMPLER_CHUNK_ELEMENTS = 2**22  # logits that the sampler upcasts, sorts and sums at one time
REFERENCE_SCORE_ELEMENTS = 2**22  # attention scores that the reference kernel holds at one time
GATHERED_PER_QUERY = 4  # KV elements that Hopper's prefill may gather from their blocks, per query element
MAX_GRAPH_TOKENS = 512  # larger decode steps keep the GPU busy without a CUDA graph
ALLOCATOR_SLACK_BYTES = 160 * MIB  # torch maps GPU memory in 20 MiB pages, in several pools

_FLOAT32_BYTES = 4
_PENALTY_BYTES_PER_ELEMENT = 24  # float32 copies of the logits
_SORT_BYTES_PER_ELEMENT = 20  # the reference sampler's values, indices and workspace
_GRAPH_BYTES_PER_LAYER = MIB // 2  # the driver's copy of a layer's launches, over all batch sizes
_NCCL_LIBRARY_BYTES = 288 * MIB
_NCCL_GROUP_BYTES = 64 * MIB
_LORA_RANK_MULTIPLE = 8
_LORA_ID_BYTES = 8  # each stacked rank records which adapter it belongs to

# For each matrix and layer, the ranks of all LoRA adapters added up. It is empty without adapters.
StackedRanks = Mapping[Role, tuple[int, ...]]


def element_bytes(dtype: Dtype) -> int:
    return 4 if dtype == "float32" else 2


def weights_bytes(spec: ModelSpec, shard: Shard, dtype: Dtype) -> int:
    """Counts the model's own weights, without LoRA adapters or the draft model."""
    hidden, itemsize, layers = spec.hidden_size, element_bytes(dtype), shard.layers
    is_first, is_last = layers.start == 0, layers.stop == spec.num_layers
    vocab_matrices = int(is_first or is_last) if spec.tie_word_embeddings else is_first + is_last
    total = vocab_matrices * shard.vocab.size * hidden * itemsize + is_last * hidden * _FLOAT32_BYTES
    total += layers.size * _small_tensors_bytes(spec, shard, itemsize)

    shapes: dict[Role, tuple[int, Span, int]] = {
        "qkv_proj": (_qkv_size(spec, shard), Span(0, hidden), hidden),
        "o_proj": (hidden, shard.heads.times(spec.head_dim), spec.num_heads * spec.head_dim),
        "gate_up_proj": (2 * shard.intermediate.size, Span(0, hidden), hidden),
        "down_proj": (hidden, shard.intermediate, spec.intermediate_size),
    }
    unquantized = spec.weight_format.dense if spec.weight_format else ()
    for role, shape in shapes.items():
        num_dense = sum(kept == role and layers.start <= layer < layers.stop for layer, kept in unquantized)
        role_bytes = num_dense * matrix_bytes(*shape, None, itemsize)
        role_bytes += (layers.size - num_dense) * matrix_bytes(*shape, spec.weight_format, itemsize)
        total += num_matrices(spec, role) * role_bytes
    return total


def cache_bytes_per_token(spec: ModelSpec, shard: Shard, dtype: Dtype) -> int:
    if spec.cache_format == "FP16":
        head_bytes = spec.head_dim * element_bytes(dtype)
    else:  # the quantized values and their scale
        head_bytes = spec.head_dim // (2 if spec.cache_format == "Q4" else 1) + _FLOAT32_BYTES
    return 2 * shard.layers.size * shard.kv_heads.size * head_bytes


def draft_bytes(draft: ModelSpec | None, dtype: Dtype) -> tuple[int, int]:
    """Returns the bytes of the draft model's weights, and of its KV cache for one token."""
    if draft is None:
        return 0, 0
    shard = Shard.full(draft)
    return weights_bytes(draft, shard, dtype), cache_bytes_per_token(draft, shard, dtype)


def stacked_ranks(spec: ModelSpec) -> StackedRanks:
    """Each part of a fused matrix adds its own rank, even if the checkpoint stores the parts fused."""
    stacked = {}
    for role in ROLES if spec.loras else ():
        parts = matrix_slice(spec, Shard.full(spec), 0, role).parts
        ranks = [lora.ranks.get(name, ()) for lora in spec.loras for name, _ in parts]
        totals = map(sum, zip_longest(*ranks, fillvalue=0))
        stacked[role] = tuple(-(-total // _LORA_RANK_MULTIPLE) * _LORA_RANK_MULTIPLE for total in totals)
    return stacked


def lora_bytes(spec: ModelSpec, ranks: StackedRanks, shard: Shard, itemsize: int) -> int:
    """A worker stacks all LoRA adapters of a matrix into one A and one B."""
    if not ranks:
        return 0
    # The other dimension of each matrix is the hidden size.
    sizes: dict[Role, int] = {
        "qkv_proj": _qkv_size(spec, shard),
        "o_proj": shard.heads.size * spec.head_dim,
        "gate_up_proj": 2 * shard.intermediate.size,
        "down_proj": shard.intermediate.size,
    }
    return sum(
        sum(ranks[role][shard.layers.start : shard.layers.stop])
        * ((size + spec.hidden_size) * itemsize + _LORA_ID_BYTES)
        for role, size in sizes.items()
    )


def max_lora_rank(ranks: StackedRanks, shard: Shard) -> int:
    """The largest stacked rank among the shard's matrices."""
    in_shard = (by_layer[shard.layers.start : shard.layers.stop] for by_layer in ranks.values())
    return max(map(max, filter(None, in_shard)), default=0)


def overhead_bytes(
    spec: ModelSpec,
    shard: Shard,
    dtype: Dtype,
    limits: EngineLimits,
    device: Device,
    tp_size: int,
    links_through_host: bool = False,
    lora_rank: int = 0,
) -> int:
    """Counts everything but weights and KV cache, under the worst load that `limits` admit."""
    gathers_on_device = tp_size > 1 and (device.kind == "cpu" or not links_through_host)
    transient, persistent = _scratch_bytes(spec, shard, dtype, limits, device, gathers_on_device, lora_rank)
    if (draft := spec.draft) and shard.is_leader(spec):  # the two never run at once, so they share scratch
        for_draft = _scratch_bytes(draft, Shard.full(draft), dtype, limits, device, False, 0)
        transient, persistent = max(transient, for_draft[0]), persistent + for_draft[1]
    if device.kind == "cpu":
        return transient + persistent
    outside = outside_torch_bytes(spec, shard, device, tp_size, links_through_host)
    return transient + persistent + ALLOCATOR_SLACK_BYTES + outside


def outside_torch_bytes(
    spec: ModelSpec, shard: Shard, device: Device, tp_size: int, links_through_host: bool
) -> int:
    """The memory that torch's allocator does not see: the CUDA context, CUDA graphs and NCCL."""
    # LoRA adapters need a second set of graphs, which has about twice as many launches.
    graph_layers = shard.layers.size * (3 if spec.loras else 1)
    graph_layers += spec.draft.num_layers if spec.draft and shard.is_leader(spec) else 0
    graphs = graph_layers * _GRAPH_BYTES_PER_LAYER if device.runs_triton else 0
    groups = (tp_size > 1) + (shard.layers.start > 0) + (shard.layers.stop < spec.num_layers)
    nccl = _NCCL_LIBRARY_BYTES + groups * _NCCL_GROUP_BYTES if groups and not links_through_host else 0
    return device.generation.context_mib * MIB + graphs + nccl


def _qkv_size(spec: ModelSpec, shard: Shard) -> int:
    return (shard.heads.size + 2 * shard.kv_heads.size) * spec.head_dim


def _small_tensors_bytes(spec: ModelSpec, shard: Shard, itemsize: int) -> int:
    """Counts one layer's norms, biases and router."""
    norms = len(norm_modules(spec)) * spec.hidden_size
    if spec.qk_norm:
        norms += (shard.heads.size + shard.kv_heads.size) * spec.head_dim
    others = spec.qkv_bias * _qkv_size(spec, shard)
    others += (spec.o_proj_bias and shard.heads.start == 0) * spec.hidden_size
    others += spec.experts.num_experts * spec.hidden_size if spec.experts else 0
    return norms * _FLOAT32_BYTES + others * itemsize


def _scratch_bytes(
    spec: ModelSpec,
    shard: Shard,
    dtype: Dtype,
    limits: EngineLimits,
    device: Device,
    gathers_on_device: bool,
    lora_rank: int,
) -> tuple[int, int]:
    """Returns the transient bytes of a step, and the bytes that persist between steps."""

    def layer_bytes(tokens: int) -> int:
        lora_activations = 3 * tokens * lora_rank * element_bytes(dtype)
        return _layer_scratch_bytes(spec, shard, dtype, tokens, device) + lora_activations

    reference = 0 if device.runs_triton else _reference_scratch_bytes(spec, shard, limits)
    logits = _logits_scratch_bytes(spec, shard, dtype, limits, gathers_on_device, device.runs_triton)
    block_tables = 4 * limits.max_decode_tokens * blocks_for(limits.max_seq_len)
    graphs = layer_bytes(min(limits.max_decode_tokens, MAX_GRAPH_TOKENS)) if device.runs_triton else 0
    return max(layer_bytes(limits.max_step_tokens) + reference, logits), block_tables + graphs


def _layer_scratch_bytes(spec: ModelSpec, shard: Shard, dtype: Dtype, tokens: int, device: Device) -> int:
    attention = _qkv_size(spec, shard) + shard.heads.size * spec.head_dim
    if spec.cache_format != "FP16":
        attention *= 2  # before and after the rotation that a quantized KV cache applies
    elif device.generation.has_hopper_features:
        attention += GATHERED_PER_QUERY * shard.heads.size * spec.head_dim
    # With LoRA adapters the MLP runs unfused, so it holds gate, up and their product at once.
    widest = max(attention, 0 if spec.experts else 3 * shard.intermediate.size)
    matmuls = matmul_scratch_bytes(spec, shard, tokens, element_bytes(dtype), device.runs_triton)
    return tokens * (widest + 4 * spec.hidden_size) * element_bytes(dtype) + matmuls


def _reference_scratch_bytes(spec: ModelSpec, shard: Shard, limits: EngineLimits) -> int:
    """The reference kernels work in float32, and gather one sequence's keys and values from its blocks."""
    context = 4 * limits.max_seq_len * shard.kv_heads.size * spec.head_dim
    elementwise = limits.max_step_tokens * max(3 * spec.hidden_size, shard.intermediate.size)
    return _FLOAT32_BYTES * max(context + 3 * REFERENCE_SCORE_ELEMENTS, elementwise)


def _logits_scratch_bytes(
    spec: ModelSpec,
    shard: Shard,
    dtype: Dtype,
    limits: EngineLimits,
    gathers_on_device: bool,
    runs_triton: bool,
) -> int:
    if shard.layers.stop < spec.num_layers:
        return 0
    logits = min(LOGITS_CHUNK_TOKENS, limits.max_step_tokens) * spec.vocab_size
    copies = 2 if gathers_on_device else 1  # the all-gather's output exists beside the concatenated logits
    hidden = 2 * limits.max_step_tokens * spec.hidden_size
    per_element = _PENALTY_BYTES_PER_ELEMENT + (0 if runs_triton else _SORT_BYTES_PER_ELEMENT)
    sampler = min(logits, SAMPLER_CHUNK_ELEMENTS) * per_element if shard.is_leader(spec) else 0
    return (copies * logits + hidden) * element_bytes(dtype) + sampler
