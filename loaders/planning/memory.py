"""What a shard takes on its device. The engine sizes its buffers by the same constants."""

from loaders.devices.device import Device
from loaders.model.architecture import Architecture
from loaders.model.tensors import copies_of, norm_parts
from loaders.model.weight_format import Role
from loaders.planning.matrix_memory import matrix_bytes, product_scratch_bytes
from loaders.planning.plan import Dtype, EngineLimits, Shard, Span, pages_for

MIB = 2**20
GIB = 2**30

LOGIT_BLOCK_ROWS = 256  # rows of logits that exist at one time
SAMPLER_BLOCK_ELEMENTS = 2**22  # logits that are widened, sorted and summed at one time
TWIN_SCORE_ELEMENTS = 2**22  # attention scores that the torch twin holds at one time
GATHERED_PER_QUERY = 4  # elements of keys and values that Hopper may copy out of their pages for a step
MAX_GRAPH_ROWS = 512  # larger decode steps keep the device busy without a graph
ALLOCATOR_SLACK_BYTES = 160 * MIB  # memory is mapped in 20 MiB pieces, in several pools

_FLOAT32_BYTES = 4
_PENALTY_BYTES_PER_ELEMENT = 24  # float32 copies of the logits
_SORT_BYTES_PER_ELEMENT = 20  # the twin's values, indices and workspace
_GRAPH_BYTES_PER_LAYER = MIB // 2  # the driver's copy of a layer's launches, over all batch sizes
_NCCL_LIBRARY_BYTES = 288 * MIB
_NCCL_GROUP_BYTES = 64 * MIB


def element_bytes(dtype: Dtype) -> int:
    return 4 if dtype == "float32" else 2


def draft_on(architecture: Architecture, shard: Shard) -> Architecture | None:
    return architecture.draft if architecture.draft and shard.leads(architecture) else None


def draft_bytes(draft: Architecture | None, dtype: Dtype) -> tuple[int, int]:
    """Its weights, and its cache for one token."""
    if draft is None:
        return 0, 0
    whole = Shard.whole(draft)
    return weights_bytes(draft, whole, dtype), cache_bytes_per_token(draft, whole, dtype)


def weights_bytes(architecture: Architecture, shard: Shard, dtype: Dtype) -> int:
    """The model's own, without adapters or draft."""
    hidden, size, layers = architecture.hidden_size, element_bytes(dtype), shard.layers
    first, last = layers.start == 0, layers.stop == architecture.layers
    vocabulary_tables = int(first or last) if architecture.tied_embeddings else first + last
    total = vocabulary_tables * shard.vocabulary.size * hidden * size + last * hidden * _FLOAT32_BYTES
    total += layers.size * _small_tensors_bytes(architecture, shard, size)

    weight_format, queries = architecture.weight_format, architecture.heads * architecture.head_size
    shapes: dict[Role, tuple[int, Span, int]] = {
        "query_key_value": (_projected_rows(architecture, shard), Span(0, hidden), hidden),
        "attention_output": (hidden, shard.heads.times(architecture.head_size), queries),
        "gate_up": (2 * shard.mlp_channels.size, Span(0, hidden), hidden),
        "down": (hidden, shard.mlp_channels, architecture.mlp_channels),
    }
    for role, (rows, columns, stored_columns) in shapes.items():
        left_dense = weight_format.dense if weight_format else ()
        dense = sum(kept == role and layers.start <= layer < layers.stop for layer, kept in left_dense)
        layer_bytes = [
            matrix_bytes(rows, columns, stored_columns, each, size) for each in (None, weight_format)
        ]
        copies = copies_of(architecture, role)
        total += copies * (dense * layer_bytes[0] + (layers.size - dense) * layer_bytes[1])
    return total


def cache_bytes_per_token(architecture: Architecture, shard: Shard, dtype: Dtype) -> int:
    head_size, cache_format = architecture.head_size, architecture.cache_format
    head_bytes = head_size // (2 if cache_format == "Q4" else 1) + _FLOAT32_BYTES  # codes, and their scale
    if cache_format == "FP16":
        head_bytes = head_size * element_bytes(dtype)
    return 2 * shard.layers.size * shard.kv_heads.size * head_bytes


def overhead_bytes(
    architecture: Architecture,
    shard: Shard,
    dtype: Dtype,
    limits: EngineLimits,
    device: Device,
    tensor_size: int,
    links_through_host: bool = False,
    adapter_rank: int = 0,
) -> int:
    """Everything but weights and cache, under the worst load that `limits` admit.

    `adapter_rank` is the largest that the adapters add up to on one of the shard's matrices.
    """
    gathers_here = tensor_size > 1 and (device.kind == "cpu" or not links_through_host)
    passing, kept = _scratch_bytes(architecture, shard, dtype, limits, device, gathers_here, adapter_rank)
    if draft := draft_on(architecture, shard):  # it takes turns with the model
        draft_passing, draft_kept = _scratch_bytes(draft, Shard.whole(draft), dtype, limits, device, False, 0)
        passing, kept = max(passing, draft_passing), kept + draft_kept
    tensors = passing + kept
    if device.kind == "cpu":
        return tensors
    outside = outside_torch_bytes(architecture, shard, device, tensor_size, links_through_host)
    return tensors + ALLOCATOR_SLACK_BYTES + outside


def outside_torch_bytes(
    architecture: Architecture, shard: Shard, device: Device, tensor_size: int, links_through_host: bool
) -> int:
    """What a CUDA worker takes that torch's allocator does not see."""
    # Adapters bring a second set of graphs, with about twice the launches.
    graph_layers = shard.layers.size * (3 if architecture.adapters else 1)
    graph_layers += draft.layers if (draft := draft_on(architecture, shard)) else 0
    graphs = graph_layers * _GRAPH_BYTES_PER_LAYER if device.runs_triton else 0
    groups = (tensor_size > 1) + (shard.layers.start > 0) + (shard.layers.stop < architecture.layers)
    links = _NCCL_LIBRARY_BYTES + groups * _NCCL_GROUP_BYTES if groups and not links_through_host else 0
    return context_bytes(device) + graphs + links


def _scratch_bytes(
    architecture: Architecture,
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
        return _layer_scratch_bytes(architecture, shard, dtype, tokens, device) + adapters

    passing = max(
        layer_bytes(limits.step_tokens)
        + (0 if device.runs_triton else _twin_scratch_bytes(architecture, shard, limits)),
        _logits_scratch_bytes(architecture, shard, dtype, limits, gathers_here, device.runs_triton),
    )
    page_tables = 4 * limits.decode_rows * pages_for(limits.max_seq_len)
    graphs = layer_bytes(min(limits.decode_rows, MAX_GRAPH_ROWS)) if device.runs_triton else 0
    return passing, page_tables + graphs


def context_bytes(device: Device) -> int:
    return device.generation.context_mib * MIB


def _projected_rows(architecture: Architecture, shard: Shard) -> int:
    return (shard.heads.size + 2 * shard.kv_heads.size) * architecture.head_size


def _small_tensors_bytes(architecture: Architecture, shard: Shard, size: int) -> int:
    """One layer's norms, biases and router."""
    hidden = architecture.hidden_size
    norms = len(norm_parts(architecture)) * hidden
    if architecture.head_norm:
        norms += (shard.heads.size + shard.kv_heads.size) * architecture.head_size
    others = architecture.query_key_value_bias * _projected_rows(architecture, shard)
    others += (architecture.attention_output_bias and shard.heads.start == 0) * hidden
    others += architecture.experts.count * hidden if architecture.experts else 0
    return norms * _FLOAT32_BYTES + others * size


def _layer_scratch_bytes(
    architecture: Architecture, shard: Shard, dtype: Dtype, tokens: int, device: Device
) -> int:
    attention = _projected_rows(architecture, shard) + shard.heads.size * architecture.head_size
    if architecture.cache_format != "FP16":
        attention *= 2  # before and after mixing
    elif device.generation.has_hopper_features:
        attention += GATHERED_PER_QUERY * shard.heads.size * architecture.head_size
    # Gate, up and their product: the MLP as it runs unfused, which adapters always make it.
    widest = max(attention, 0 if architecture.experts else 3 * shard.mlp_channels.size)
    products = product_scratch_bytes(architecture, shard, tokens, element_bytes(dtype), device.runs_triton)
    return tokens * (widest + 4 * architecture.hidden_size) * element_bytes(dtype) + products


def _twin_scratch_bytes(architecture: Architecture, shard: Shard, limits: EngineLimits) -> int:
    """The twins work in float32, and gather one sequence's keys and values out of its pages."""
    context = 4 * limits.max_seq_len * shard.kv_heads.size * architecture.head_size
    elementwise = limits.step_tokens * max(3 * architecture.hidden_size, shard.mlp_channels.size)
    return 4 * max(context + 3 * TWIN_SCORE_ELEMENTS, elementwise)


def _logits_scratch_bytes(
    architecture: Architecture,
    shard: Shard,
    dtype: Dtype,
    limits: EngineLimits,
    gathers_here: bool,
    runs_triton: bool,
) -> int:
    if shard.layers.stop < architecture.layers:
        return 0
    samples = shard.vocabulary.start == 0
    rows = min(LOGIT_BLOCK_ROWS, limits.step_tokens)
    logits = rows * architecture.vocab_size
    copies = 2 if gathers_here else 1  # as gathered, and as joined or as this shard computed them
    hidden = 2 * limits.step_tokens * architecture.hidden_size
    sampler_bytes = _PENALTY_BYTES_PER_ELEMENT + (0 if runs_triton else _SORT_BYTES_PER_ELEMENT)
    sampler = min(logits, SAMPLER_BLOCK_ELEMENTS) * sampler_bytes if samples else 0
    return (copies * logits + hidden) * element_bytes(dtype) + sampler
