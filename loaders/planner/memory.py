"""The bytes that a shard takes on its device. The engine sizes its buffers with the same constants."""

from collections.abc import Iterable, Mapping
from functools import cache
from math import prod
from typing import NamedTuple

from loaders.devices.device import MIB, Device
from loaders.models.ffn import MoE
from loaders.models.mixers import MLA, Attention, KVCacheSpec, StateSpec
from loaders.models.shard import Axis, Shard, Span
from loaders.models.spec import CacheFormat, LayerSpec, ModelSpec
from loaders.models.weight_format import Formats
from loaders.models.weights import Linear, Vector, Weights, host_tables
from loaders.planner.attention_memory import AttentionLoad
from loaders.planner.draft_lm_head import draft_lm_head, draft_lm_head_bytes
from loaders.planner.indexer_memory import sparse_scratch_bytes
from loaders.planner.matrix_memory import linear_bytes, matmul_scratch_bytes
from loaders.planner.mla_memory import mla_prefill_bytes, mla_step_bytes
from loaders.planner.plan import BLOCK_TOKENS, FLOAT32_BYTES, Dtype, EngineLimits, blocks_for
from loaders.planner.recurrent_memory import recurrent_scratch_bytes
from loaders.planner.vision_memory import embedding_width, vision_scratch_bytes, vision_weights_bytes
from loaders.settings.hardware import LinkRoute

LOGITS_CHUNK_TOKENS = 256  # tokens whose logits exist at one time
SAMPLER_CHUNK_ELEMENTS = 2**22  # logits that the sampler upcasts, sorts and sums at one time
REFERENCE_SCORE_ELEMENTS = 2**22  # attention scores that the reference kernel holds at one time
MAX_GRAPH_TOKENS = 512  # larger decode steps keep the GPU busy without a CUDA graph
ALLOCATOR_SLACK_BYTES = 160 * MIB  # torch maps GPU memory in 20 MiB pages, in several pools

_TOKEN_ID_BYTES = 4
_PENALTY_BYTES_PER_ELEMENT = 24  # float32 copies of the logits, and the counts of penalties
_SORT_BYTES_PER_ELEMENT = 20  # the reference sampler's values, indices and workspace
_GRAPH_BYTES_PER_LAYER = MIB // 2  # the driver's copy of a layer's launches, over all batch sizes
_NCCL_LIBRARY_BYTES = 288 * MIB
_NCCL_GROUP_BYTES = 64 * MIB  # over PCIe or an NVLink bridge, and with buffers in host memory
_NCCL_CHANNEL_BYTES = 12 * MIB  # the send and receive buffers of one peer-to-peer ring
_NCCL_CHANNELS_PER_NVLINK = 2
_NVLS_CHANNEL_BYTES = 2 * MIB  # for each rank of the group
_LORA_RANK_MULTIPLE = 8
_LORA_ID_BYTES = 8  # each stacked rank records which adapter it belongs to
_UNLIMITED_TOKENS = 2**60

# For each layer and each of its matrices, the ranks of all LoRA adapters added up. It is empty without any.
StackedRanks = tuple[Mapping[str, int], ...]
_Splits = tuple[tuple[Axis, Span], ...]


class CacheCost(NamedTuple):
    """The bytes that some layers take for each unit of the three cache groups."""

    full_token_bytes: int = 0
    window_token_bytes: int = 0
    slot_bytes: int = 0
    token_id_bytes: int = 0  # The leader keeps the id of each token in the full pool, for penalties.

    @classmethod
    def total(cls, costs: Iterable[tuple["CacheCost", int]]) -> "CacheCost":
        """Adds up costs, each as many times as its count."""
        full = window = slot = token_id = 0
        for cost, count in costs:
            full += count * cost.full_token_bytes
            window += count * cost.window_token_bytes
            slot += count * cost.slot_bytes
            token_id += count * cost.token_id_bytes
        return cls(full, window, slot, token_id)

    @property
    def token_bytes(self) -> int:
        return self.full_token_bytes + self.window_token_bytes

    def bytes_for(self, limits: EngineLimits, cache_tokens: int) -> int:
        window_tokens = min(cache_tokens, limits.window_tokens or cache_tokens)
        kv_bytes = cache_tokens * self.full_token_bytes + window_tokens * self.window_token_bytes
        return kv_bytes + cache_tokens * self.token_id_bytes + limits.state_slots * self.slot_bytes

    def sequence_bytes(self, tokens: int, sliding_window: int) -> int:
        """What one running sequence of this length holds."""
        window_bytes = min(tokens, sliding_window) * self.window_token_bytes
        return tokens * self.full_token_bytes + window_bytes + self.slot_bytes

    def tokens_within(self, limits: EngineLimits, num_bytes: int) -> int:
        """The inverse of `bytes_for`. It is negative if not even the recurrent states fit."""
        num_bytes -= limits.state_slots * self.slot_bytes
        token_bytes = self.token_bytes + self.token_id_bytes
        if limits.window_tokens and num_bytes >= limits.window_tokens * token_bytes:
            num_bytes -= limits.window_tokens * self.window_token_bytes
            token_bytes -= self.window_token_bytes
        if token_bytes:
            return num_bytes // token_bytes
        return _UNLIMITED_TOKENS if num_bytes >= 0 else num_bytes


class LayerCost(NamedTuple):
    """What a shard holds of one kind of layer."""

    weights: Weights
    weights_bytes: int
    experts_bytes: int  # included in weights_bytes
    cache: CacheCost


class Footprint:
    """Counts the bytes of one model's shards.

    A search tries many shards that differ only in their layers, their device or their limits. So this
    remembers its sums, and what each kind of layer takes under each tensor split.
    """

    def __init__(self, spec: ModelSpec, dtype: Dtype) -> None:
        self.spec, self.itemsize = spec, element_bytes(dtype)
        self.kinds = tuple(dict.fromkeys(filter(None, (*spec.layers, spec.mtp))))
        self._lora_ranks = stacked_ranks(spec)
        self.layer_counts = cache(spec.layer_counts)
        self.weights_bytes = cache(self._count_weights_bytes)
        self.host_table_bytes = cache(self._count_host_table_bytes)
        self.lora_bytes = cache(self._count_lora_bytes)
        self.cache_cost = cache(self._count_cache_cost)
        self._layer_costs = cache(self._count_layer_costs)
        self._lora_rank = cache(self._max_lora_rank)
        self._layer_scratch_bytes = cache(self._count_layer_scratch_bytes)
        self.draft = Footprint(spec.draft, dtype) if spec.draft else None
        self.draft_weights_bytes = self.draft_token_bytes = 0
        if spec.draft and self.draft:
            self.draft_weights_bytes = self.draft.weights_bytes(spec.draft.full_shard)
            # The draft model uses the block tables of the full layers, even for its own sliding layers.
            self.draft_token_bytes = self.draft.cache_cost(spec.draft.full_shard).token_bytes
        self.leader_weights_bytes = self.draft_weights_bytes + vision_weights_bytes(spec, self.itemsize)

    def bytes_of(self, weights: Iterable[Linear | Vector], formats: Formats) -> int:
        return sum(
            linear_bytes(weight, formats, self.itemsize, self.spec.keeps_16_bits)
            if isinstance(weight, Linear)
            else weight.num_elements * FLOAT32_BYTES
            for weight in weights
        )

    def layer_costs(self, shard: Shard) -> Mapping[LayerSpec, LayerCost]:
        """Covers every kind of layer in the model, whether or not the shard has one."""
        return self._layer_costs(shard.splits)

    def layers(self, shard: Shard) -> list[tuple[LayerCost, int]]:
        """Returns each kind of layer that the shard has, with the number of them."""
        costs = self.layer_costs(shard)
        return [(costs[layer], count) for layer, count in self.layer_counts(shard.layers).items()]

    def overhead_bytes(
        self,
        shard: Shard,
        limits: EngineLimits,
        device: Device,
        tp_size: int,
        link_route: LinkRoute = "auto",
    ) -> int:
        """Counts everything but weights and caches, under the worst load that `limits` admit."""
        spec, gathers_on_device = self.spec, tp_size > 1 and (device.kind == "cpu" or link_route != "host")
        transient, persistent = self._scratch_bytes(shard, limits, device, gathers_on_device)
        if spec.draft and self.draft and spec.is_leader(shard):  # The two never run at once.
            for_draft = self.draft._scratch_bytes(spec.draft.full_shard, limits, device, False)
            transient, persistent = max(transient, for_draft[0]), persistent + for_draft[1]
        if spec.is_leader(shard):
            persistent += vision_scratch_bytes(spec, self.itemsize, device)
        if device.kind == "cpu":
            return transient + persistent
        outside = outside_torch_bytes(spec, shard, device, tp_size, link_route)
        return transient + persistent + ALLOCATOR_SLACK_BYTES + outside

    def _count_weights_bytes(self, shard: Shard) -> int:
        """Counts the model's own weights, without host tables, LoRA adapters or the draft model."""
        outer = self.bytes_of(self.spec.outer_weights(shard).values(), self.spec.formats)
        layers = sum(count * layer.weights_bytes for layer, count in self.layers(shard))
        return outer + layers - self.host_table_bytes(shard)

    def _count_host_table_bytes(self, shard: Shard) -> int:
        tables = host_tables(self.spec.outer_weights(shard)).values()
        return self.bytes_of(tables, self.spec.formats)

    def _count_cache_cost(self, shard: Shard) -> CacheCost:
        """Includes the leader's token ids and draft model, and the MTP head on the last stage."""
        spec, costs = self.spec, [(layer.cache, count) for layer, count in self.layers(shard)]
        if spec.is_leader(shard):
            costs.append((CacheCost(self.draft_token_bytes, token_id_bytes=_TOKEN_ID_BYTES), 1))
        if mtp := _mtp_layer(spec, shard):  # Each state slot also keeps the hidden state that it drafts from.
            hidden_bytes = spec.residual_size * self.itemsize
            costs.append((self.layer_costs(shard)[mtp].cache._replace(slot_bytes=hidden_bytes), 1))
        return CacheCost.total(costs)

    def _count_lora_bytes(self, shard: Shard) -> int:
        """A worker stacks all LoRA adapters of a matrix into one A and one B."""
        if not self._lora_ranks:
            return 0
        costs, total = self.layer_costs(shard), 0
        for index in range(shard.layers.start, shard.layers.stop):
            for role, rank in self._lora_ranks[index].items():
                matrix = _linear(costs[self.spec.layers[index]].weights, role)
                total += rank * ((matrix.num_rows + matrix.columns.size) * self.itemsize + _LORA_ID_BYTES)
        return total

    def _count_layer_costs(self, splits: _Splits) -> dict[LayerSpec, LayerCost]:
        spec, itemsize, costs = self.spec, self.itemsize, {}
        shard = Shard(Span(0, 0), Span(0, 0), splits)
        for layer in self.kinds:
            weights = layer.weights(spec.hidden_size, shard)
            experts = [own for own in weights.values() if isinstance(own, Linear) and own.routing]
            needs = (
                layer.mixer.cache(shard) if layer.mixer else None,
                layer.ngram.cache(spec.hidden_size) if layer.ngram else None,
            )
            costs[layer] = LayerCost(
                weights,
                self.bytes_of(weights.values(), layer.formats),
                self.bytes_of(experts, layer.formats),
                CacheCost.total((layer_cache_cost(own, spec.cache_format, itemsize), 1) for own in needs),
            )
        return costs

    def _max_lora_rank(self, layers: Span) -> int:
        return max((max(ranks.values()) for ranks in self._lora_ranks[layers.start : layers.stop]), default=0)

    def _scratch_bytes(
        self, shard: Shard, limits: EngineLimits, device: Device, gathers_on_device: bool
    ) -> tuple[int, int]:
        """Returns the transient bytes of a step, and the bytes that persist between steps."""
        layers, runs_triton = shard.layers, device.runs_triton
        width = 3 * self._lora_rank(layers) + embedding_width(self.spec)
        if per_layer := self.spec.layers[0].per_layer_embedding:  # All layers' inputs are computed at once.
            width += (2 * layers.size + 4) * per_layer.size

        def step_bytes(tokens: int) -> int:
            load = AttentionLoad.of(limits, tokens)
            layer_bytes = self._layer_scratch_bytes(shard.splits, tokens, runs_triton, load)
            layer_bytes += max(
                sparse_scratch_bytes(layer.mixer, shard, tokens, limits.max_seq_len, self.itemsize)
                for layer in self.kinds
            )
            return layer_bytes + tokens * width * self.itemsize

        reference = 0 if runs_triton else self._reference_scratch_bytes(shard, limits)
        logits = self._logits_scratch_bytes(shard, limits, gathers_on_device, runs_triton)
        block_tables = 4 * limits.max_decode_tokens * blocks_for(limits.max_seq_len)
        graphs = step_bytes(min(limits.max_decode_tokens, MAX_GRAPH_TOKENS)) if runs_triton else 0
        transient, persistent = step_bytes(limits.max_step_tokens) + reference, block_tables + graphs
        transient += mla_prefill_bytes(self.spec, shard, limits, self.itemsize)
        if _mtp_layer(self.spec, shard):
            # The head has its own inputs, graphs and hidden states. Its layer needs what any other does,
            # beside the model's output and the two normalized halves of its input.
            hidden_bytes = self.spec.residual_size * self.itemsize
            transient += 3 * limits.max_step_tokens * hidden_bytes
            persistent = 2 * persistent + (8 * limits.max_decode_tokens + 1) * hidden_bytes
        if stated := draft_lm_head(self.spec, shard, runs_triton):
            drafting, copy = draft_lm_head_bytes(*stated, limits.max_verify_tokens, self.itemsize)
            logits, persistent = max(logits, drafting), persistent + copy
        return max(transient, logits), persistent

    def _count_layer_scratch_bytes(
        self, splits: _Splits, tokens: int, runs_triton: bool, load: AttentionLoad
    ) -> int:
        hidden, itemsize, largest = self.spec.hidden_size, self.itemsize, 0
        shard = Shard(Span(0, 0), Span(0, 0), splits)
        for layer, cost in self.layer_costs(shard).items():
            weights, mixer = cost.weights, 0
            if isinstance(layer.mixer, Attention):
                queries = _linear(weights, "o_proj").columns.size
                mixer = _linear(weights, "qkv_proj").num_rows + queries
                if self.spec.cache_format != "FP16":
                    mixer *= 2  # before and after the rotation that a quantized KV cache applies
                if runs_triton:
                    kernel_bytes = load.scratch_bytes(layer.mixer.heads(shard).size, layer.mixer.head_dim)
                    mixer += -(-kernel_bytes // (tokens * itemsize))
            elif isinstance(layer.mixer, MLA):
                mixer = -(-mla_step_bytes(layer.mixer, shard, tokens, itemsize, load) // (tokens * itemsize))
            elif layer.mixer:
                kernel_bytes = recurrent_scratch_bytes(layer.mixer, shard, tokens, itemsize, runs_triton)
                mixer = _linear(weights, "in_proj").num_rows + -(-kernel_bytes // (tokens * itemsize))
            # With LoRA adapters an MLP runs unfused, so it holds gate, up and their product at once.
            ffn = 3 * _linear(weights, "down_proj").columns.size if "down_proj" in weights else 0
            if isinstance(layer.ffn, MoE):
                # The router has logits and a float32 softmax. Experts beside an MLP have their own inputs.
                ffn += 3 * layer.ffn.num_experts + (2 * hidden if layer.ffn.shared else 0)
                ffn += 2 * layer.ffn.latent_size
            matmuls = matmul_scratch_bytes(weights, layer.formats, tokens, itemsize, runs_triton)
            lanes = max((own.scratch_width(hidden) for own in (layer.lanes, layer.ngram) if own), default=0)
            width = max(mixer, ffn, lanes) + self.spec.residual_size + 3 * hidden
            largest = max(largest, tokens * width * itemsize + matmuls)
        return largest

    def _reference_scratch_bytes(self, shard: Shard, limits: EngineLimits) -> int:
        """The reference kernels work in float32, and gather a sequence's keys and values from its blocks."""
        kv_width, width = 0, 3 * self.spec.residual_size
        for layer in self.kinds:
            if isinstance(layer.mixer, Attention):
                kv_width = max(kv_width, layer.mixer.kv_heads(shard).size * layer.mixer.head_dim)
            elif isinstance(layer.mixer, MLA):
                kv_width = max(kv_width, layer.mixer.kv_lora_rank, layer.mixer.expanded_dim)
            if layer.ffn:
                width = max(width, *(shard.span(own).size for own in layer.ffn.axes if own.name != "experts"))
        attention = 4 * limits.max_seq_len * kv_width + 3 * REFERENCE_SCORE_ELEMENTS
        return FLOAT32_BYTES * max(attention, limits.max_step_tokens * width)

    def _logits_scratch_bytes(
        self, shard: Shard, limits: EngineLimits, gathers_on_device: bool, runs_triton: bool
    ) -> int:
        spec, itemsize = self.spec, self.itemsize
        if shard.layers.stop < spec.num_layers:
            return 0
        tokens = min(LOGITS_CHUNK_TOKENS, limits.max_step_tokens)
        logits, hidden = tokens * spec.vocab_size, 2 * limits.max_step_tokens * spec.residual_size
        copies = 2 if gathers_on_device else 1  # The all-gather's output exists beside the concatenation.
        per_element = _PENALTY_BYTES_PER_ELEMENT + (0 if runs_triton else _SORT_BYTES_PER_ELEMENT)
        sampler = min(logits, SAMPLER_CHUNK_ELEMENTS) * per_element if spec.is_leader(shard) else 0
        lm_head = 0
        if spec.formats:
            lm_head = matmul_scratch_bytes(
                spec.outer_weights(shard), spec.formats, tokens, itemsize, runs_triton
            )
        return (copies * logits + hidden) * itemsize + max(sampler, lm_head)


def element_bytes(dtype: Dtype) -> int:
    return 4 if dtype == "float32" else 2


def weights_bytes(spec: ModelSpec, shard: Shard, dtype: Dtype) -> int:
    """Counts the model's own weights, without LoRA adapters or the draft model."""
    footprint = Footprint(spec, dtype)
    return footprint.weights_bytes(shard) + footprint.host_table_bytes(shard)


def cache_bytes(spec: ModelSpec, shard: Shard, dtype: Dtype, limits: EngineLimits, num_blocks: int) -> int:
    """Counts all cache groups, and on the leader the token ids and the draft model's KV cache."""
    return Footprint(spec, dtype).cache_cost(shard).bytes_for(limits, num_blocks * BLOCK_TOKENS)


def layer_cache_cost(
    needs: KVCacheSpec | StateSpec | None, cache_format: CacheFormat, itemsize: int
) -> CacheCost:
    if needs is None:
        return CacheCost()
    if isinstance(needs, StateSpec):
        return CacheCost(0, 0, prod(needs.conv_shape) * itemsize + prod(needs.state_shape) * FLOAT32_BYTES)
    if cache_format == "FP16":
        head_bytes = sum(needs.widths) * itemsize
    else:  # the codes of a key and a value, and their scales
        head_bytes = sum(needs.widths) // (2 if cache_format == "Q4" else 1) + 2 * FLOAT32_BYTES
    token_bytes = needs.num_kv_heads * head_bytes
    if indexer := needs.indexer:
        token_bytes += indexer.token_bytes(itemsize)
    return CacheCost(0, token_bytes) if needs.sliding_window else CacheCost(token_bytes)


def stacked_ranks(spec: ModelSpec) -> StackedRanks:
    """Each part of a fused matrix adds its own rank, even if the checkpoint stores the parts fused."""
    if not spec.loras:
        return ()
    weights = {layer: layer.weights(spec.hidden_size, spec.full_shard) for layer in set(spec.layers)}

    def stacked_rank(matrix: Linear, index: int) -> int:
        by_layer = (lora.ranks.get(part.module, ()) for lora in spec.loras for part in matrix.parts)
        total = sum(ranks[index] for ranks in by_layer if index < len(ranks))
        return total + -total % _LORA_RANK_MULTIPLE

    return tuple(
        {role: stacked_rank(own, index) for role, own in weights[layer].items() if isinstance(own, Linear)}
        for index, layer in enumerate(spec.layers)
    )


def outside_torch_bytes(
    spec: ModelSpec, shard: Shard, device: Device, tp_size: int, link_route: LinkRoute
) -> int:
    """The memory that torch's allocator does not see: the CUDA context, CUDA graphs and NCCL."""
    # LoRA adapters need a second set of graphs, which has about twice as many launches.
    graph_layers = shard.layers.size * (3 if spec.loras else 1)
    graph_layers += spec.draft.num_layers if spec.draft and spec.is_leader(shard) else 0
    graph_layers += 2 if _mtp_layer(spec, shard) else 0  # one to fill the head's cache, and one to draft
    graphs = graph_layers * _GRAPH_BYTES_PER_LAYER if device.runs_triton else 0
    groups = (tp_size > 1) + (shard.layers.start > 0) + (shard.layers.stop < spec.num_layers)
    return device.generation.context_mib * MIB + graphs + _nccl_bytes(device, groups, tp_size, link_route)


def _nccl_bytes(device: Device, groups: int, tp_size: int, link_route: LinkRoute) -> int:
    """Derived from NCCL 2.29's buffer sizes. A card with NVLink is assumed to use it in every group."""
    if not groups or link_route == "host":
        return 0
    if link_route != "auto" or device.nvlink_group is None:
        return _NCCL_LIBRARY_BYTES + groups * _NCCL_GROUP_BYTES
    generation = device.generation
    links = round(device.nvlink_bytes_per_s / (generation.nvlink_gb_per_s * 1e9))
    channels = min(_NCCL_CHANNELS_PER_NVLINK * links, generation.nccl_channels)
    rings = groups * max(_NCCL_GROUP_BYTES, channels * _NCCL_CHANNEL_BYTES)
    multicast = generation.nvls_channels * tp_size * _NVLS_CHANNEL_BYTES if tp_size > 2 else 0
    return _NCCL_LIBRARY_BYTES + rings + multicast


def _mtp_layer(spec: ModelSpec, shard: Shard) -> LayerSpec | None:
    return spec.mtp if shard.layers.stop == spec.num_layers else None


def _linear(weights: Weights, role: str) -> Linear:
    matrix = weights[role]
    assert isinstance(matrix, Linear)
    return matrix
