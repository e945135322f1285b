"""What a shard takes on its device. The engine sizes its buffers by the same constants."""

from collections.abc import Mapping
from itertools import zip_longest

from loaders.devices.device import ALLOCATOR_SLACK_BYTES, MIB, Device, context_bytes
from loaders.models.shard import Shard, Span
from loaders.models.spec import ModelSpec
from loaders.models.tensors import ROLES, matrix_slice, norm_modules, num_matrices
from loaders.models.weight_format import Role
from loaders.planner.matrix_memory import matmul_scratch_bytes, matrix_bytes
from loaders.planner.plan import Dtype, EngineLimits, blocks_for

LOGITS_CHUNK_TOKENS = 256  # rows of logits that exist at one time
SAMPLER_CHUNK_ELEMENTS = 2**22  # logits that are widened, sorted and summed at one time
REFERENCE_SCORE_ELEMENTS = 2**22  # attention scores that the torch twin holds at one time
GATHERED_PER_QUERY = 4  # elements of keys and values that Hopper may copy out of their pages for a step
MAX_GRAPH_TOKENS = 512  # larger decode steps keep the device busy without a graph

_FLOAT32_BYTES = 4
_PENALTY_BYTES_PER_ELEMENT = 24  # float32 copies of the logits
_SORT_BYTES_PER_ELEMENT = 20  # the twin's values, indices and workspace
_GRAPH_BYTES_PER_LAYER = MIB // 2  # the driver's copy of a layer's launches, over all batch sizes
_NCCL_LIBRARY_BYTES = 288 * MIB
_NCCL_GROUP_BYTES = 64 * MIB


def element_bytes(dtype: Dtype) -> int:
    return 4 if dtype == "float32" else 2


def draft_on(spec: ModelSpec, shard: Shard) -> ModelSpec | None:
    return spec.draft if spec.draft and shard.is_leader(spec) else None


def draft_bytes(draft: ModelSpec | None, dtype: Dtype) -> tuple[int, int]:
    """Its weights, and its cache for one token."""
    if draft is None:
        return 0, 0
    whole = Shard.full(draft)
    return weights_bytes(draft, whole, dtype), cache_bytes_per_token(draft, whole, dtype)


def weights_bytes(spec: ModelSpec, shard: Shard, dtype: Dtype) -> int:
    """The model's own, without adapters or draft."""
    hidden, size, layers = spec.hidden_size, element_bytes(dtype), shard.layers
    first, last = layers.start == 0, layers.stop == spec.num_layers
    vocabulary_tables = int(first or last) if spec.tie_word_embeddings else first + last
    total = vocabulary_tables * shard.vocab.size * hidden * size + last * hidden * _FLOAT32_BYTES
    total += layers.size * _small_tensors_bytes(spec, shard, size)

    weight_format, queries = spec.weight_format, spec.num_heads * spec.head_dim
    shapes: dict[Role, tuple[int, Span, int]] = {
        "qkv_proj": (_projected_rows(spec, shard), Span(0, hidden), hidden),
        "o_proj": (hidden, shard.heads.times(spec.head_dim), queries),
        "gate_up_proj": (2 * shard.intermediate.size, Span(0, hidden), hidden),
        "down_proj": (hidden, shard.intermediate, spec.intermediate_size),
    }
    for role, (rows, columns, stored_columns) in shapes.items():
        left_dense = weight_format.dense if weight_format else ()
        dense = sum(kept == role and layers.start <= layer < layers.stop for layer, kept in left_dense)
        layer_bytes = [
            matrix_bytes(rows, columns, stored_columns, each, size) for each in (None, weight_format)
        ]
        copies = num_matrices(spec, role)
        total += copies * (dense * layer_bytes[0] + (layers.size - dense) * layer_bytes[1])
    return total


def cache_bytes_per_token(spec: ModelSpec, shard: Shard, dtype: Dtype) -> int:
    head_dim, cache_format = spec.head_dim, spec.cache_format
    head_bytes = head_dim // (2 if cache_format == "Q4" else 1) + _FLOAT32_BYTES  # codes, and their scale
    if cache_format == "FP16":
        head_bytes = head_dim * element_bytes(dtype)
    return 2 * shard.layers.size * shard.kv_heads.size * head_bytes


def overhead_bytes(
    spec: ModelSpec,
    shard: Shard,
    dtype: Dtype,
    limits: EngineLimits,
    device: Device,
    tp_size: int,
    links_through_host: bool = False,
    adapter_rank: int = 0,
) -> int:
    """Everything but weights and cache, under the worst load that `limits` admit.

    `adapter_rank` is the largest that the adapters add up to on one of the shard's matrices.
    """
    gathers_here = tp_size > 1 and (device.kind == "cpu" or not links_through_host)
    passing, kept = _scratch_bytes(spec, shard, dtype, limits, device, gathers_here, adapter_rank)
    if draft := draft_on(spec, shard):  # it takes turns with the model
        draft_passing, draft_kept = _scratch_bytes(draft, Shard.full(draft), dtype, limits, device, False, 0)
        passing, kept = max(passing, draft_passing), kept + draft_kept
    tensors = passing + kept
    if device.kind == "cpu":
        return tensors
    outside = outside_torch_bytes(spec, shard, device, tp_size, links_through_host)
    return tensors + ALLOCATOR_SLACK_BYTES + outside


def outside_torch_bytes(
    spec: ModelSpec, shard: Shard, device: Device, tp_size: int, links_through_host: bool
) -> int:
    """What a CUDA worker takes that torch's allocator does not see."""
    # Adapters bring a second set of graphs, with about twice the launches.
    graph_layers = shard.layers.size * (3 if spec.loras else 1)
    graph_layers += draft.num_layers if (draft := draft_on(spec, shard)) else 0
    graphs = graph_layers * _GRAPH_BYTES_PER_LAYER if device.runs_triton else 0
    groups = (tp_size > 1) + (shard.layers.start > 0) + (shard.layers.stop < spec.num_layers)
    links = _NCCL_LIBRARY_BYTES + groups * _NCCL_GROUP_BYTES if groups and not links_through_host else 0
    return context_bytes(device) + graphs + links


def _scratch_bytes(
    spec: ModelSpec,
    shard: Shard,
    dtype: Dtype,
    limits: EngineLimits,
    device: Device,
    gathers_here: bool,
    adapter_rank: int,
) -> tuple[int, int]:
    """What a step takes while it runs, and what is kept between steps."""

    def layer_bytes(tokens: int) -> int:
        adapters = 3 * tokens * adapter_rank * element_bytes(dtype)
        return _layer_scratch_bytes(spec, shard, dtype, tokens, device) + adapters

    passing = max(
        layer_bytes(limits.max_step_tokens)
        + (0 if device.runs_triton else _twin_scratch_bytes(spec, shard, limits)),
        _logits_scratch_bytes(spec, shard, dtype, limits, gathers_here, device.runs_triton),
    )
    page_tables = 4 * limits.max_decode_tokens * blocks_for(limits.max_seq_len)
    graphs = layer_bytes(min(limits.max_decode_tokens, MAX_GRAPH_TOKENS)) if device.runs_triton else 0
    return passing, page_tables + graphs


def _projected_rows(spec: ModelSpec, shard: Shard) -> int:
    return (shard.heads.size + 2 * shard.kv_heads.size) * spec.head_dim


def _small_tensors_bytes(spec: ModelSpec, shard: Shard, size: int) -> int:
    """One layer's norms, biases and router."""
    hidden = spec.hidden_size
    norms = len(norm_modules(spec)) * hidden
    if spec.qk_norm:
        norms += (shard.heads.size + shard.kv_heads.size) * spec.head_dim
    others = spec.qkv_bias * _projected_rows(spec, shard)
    others += (spec.o_proj_bias and shard.heads.start == 0) * hidden
    others += spec.experts.num_experts * hidden if spec.experts else 0
    return norms * _FLOAT32_BYTES + others * size


def _layer_scratch_bytes(spec: ModelSpec, shard: Shard, dtype: Dtype, tokens: int, device: Device) -> int:
    attention = _projected_rows(spec, shard) + shard.heads.size * spec.head_dim
    if spec.cache_format != "FP16":
        attention *= 2  # before and after mixing
    elif device.generation.has_hopper_features:
        attention += GATHERED_PER_QUERY * shard.heads.size * spec.head_dim
    # Gate, up and their product: the MLP as it runs unfused, which adapters always make it.
    widest = max(attention, 0 if spec.experts else 3 * shard.intermediate.size)
    products = matmul_scratch_bytes(spec, shard, tokens, element_bytes(dtype), device.runs_triton)
    return tokens * (widest + 4 * spec.hidden_size) * element_bytes(dtype) + products


def _twin_scratch_bytes(spec: ModelSpec, shard: Shard, limits: EngineLimits) -> int:
    """The twins work in float32, and gather one sequence's keys and values out of its pages."""
    context = 4 * limits.max_seq_len * shard.kv_heads.size * spec.head_dim
    elementwise = limits.max_step_tokens * max(3 * spec.hidden_size, shard.intermediate.size)
    return 4 * max(context + 3 * REFERENCE_SCORE_ELEMENTS, elementwise)


def _logits_scratch_bytes(
    spec: ModelSpec,
    shard: Shard,
    dtype: Dtype,
    limits: EngineLimits,
    gathers_here: bool,
    runs_triton: bool,
) -> int:
    if shard.layers.stop < spec.num_layers:
        return 0
    samples = shard.vocab.start == 0
    rows = min(LOGITS_CHUNK_TOKENS, limits.max_step_tokens)
    logits = rows * spec.vocab_size
    copies = 2 if gathers_here else 1  # as gathered, and as joined or as this shard computed them
    hidden = 2 * limits.max_step_tokens * spec.hidden_size
    sampler_bytes = _PENALTY_BYTES_PER_ELEMENT + (0 if runs_triton else _SORT_BYTES_PER_ELEMENT)
    sampler = min(logits, SAMPLER_CHUNK_ELEMENTS) * sampler_bytes if samples else 0
    return (copies * logits + hidden) * element_bytes(dtype) + sampler


RANK_MULTIPLE = 8

_OWNER_BYTES = 8  # which adapter a rank belongs to

StackedRanks = Mapping[Role, tuple[int, ...]]  # layer by layer; empty if there is no adapter


def stacked_ranks(spec: ModelSpec) -> StackedRanks:
    """Every part of a matrix has ranks of its own, also where the checkpoint holds the parts as one."""
    if not spec.loras:
        return {}
    stacked = {}
    for role in ROLES:
        parts = matrix_slice(spec, Shard.full(spec), 0, role).parts
        ranks = [adapter.ranks.get(name, ()) for adapter in spec.loras for name, _ in parts]
        totals = map(sum, zip_longest(*ranks, fillvalue=0))
        stacked[role] = tuple(-(-total // RANK_MULTIPLE) * RANK_MULTIPLE for total in totals)
    return stacked


def lora_bytes(spec: ModelSpec, ranks: StackedRanks, shard: Shard, element_bytes: int) -> int:
    if not ranks:
        return 0
    queries, keys = (heads.size * spec.head_dim for heads in (shard.heads, shard.kv_heads))
    # The other side of each matrix is the hidden size.
    sides: dict[Role, int] = {
        "qkv_proj": queries + 2 * keys,
        "o_proj": queries,
        "gate_up_proj": 2 * shard.intermediate.size,
        "down_proj": shard.intermediate.size,
    }
    return sum(
        sum(ranks[role][shard.layers.start : shard.layers.stop])
        * ((side + spec.hidden_size) * element_bytes + _OWNER_BYTES)
        for role, side in sides.items()
    )


def largest_rank(ranks: StackedRanks, shard: Shard) -> int:
    spans = (by_layer[shard.layers.start : shard.layers.stop] for by_layer in ranks.values())
    return max(map(max, filter(None, spans)), default=0)
