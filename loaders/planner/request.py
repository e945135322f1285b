"""The planner's input, and the numbers that it derives from each model's settings."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import msgspec
from msgspec.structs import replace

from loaders.devices.device import MIB, Device
from loaders.devices.host_memory import HostMemory
from loaders.errors import GpuloomError
from loaders.models.shard import Axis, Shard
from loaders.models.spec import ModelSpec
from loaders.models.vision import Vision
from loaders.planner.budget import (
    NO_RESERVATION,
    DeviceBudget,
    Reservation,
    device_budgets,
    host_budget_bytes,
)
from loaders.planner.memory import CacheCost, Footprint
from loaders.planner.offload import OffloadBounds, OffloadSizer, lookup_tables, moe_layers
from loaders.planner.plan import (
    NO_HOST_CACHE,
    NO_OFFLOAD,
    Dtype,
    EncoderPlan,
    EngineLimits,
    ModelPlan,
    round_up_to_blocks,
)
from loaders.planner.pools import (
    CPU_CACHE_BYTES,
    TYPICAL_REQUEST_TOKENS,
    PoolSizer,
    full_length_sequences,
    whole_image_tokens,
)
from loaders.settings.hardware import LinkRoute
from loaders.settings.model import ModelSettings
from loaders.settings.overrides import apply_overrides
from loaders.sources.encoder import EncoderSpec
from loaders.sources.resolved import ResolvedModel

CONTEXT_STEP_TOKENS = 256  # an unset max_seq_len is lowered in steps of this size, and never below one step
USEFUL_TOKENS = 8192  # a smaller context or KV cache is a last resort
LONG_CONTEXT_TOKENS = 65536  # Up to here, a longer context is worth more than replicas or a larger batch.
_OFFLOAD_SEQUENCES = 8  # The pools grow to this many sequences before memory goes to the expert cache.

AnyModel = ResolvedModel | EncoderSpec


class PlanRequest(msgspec.Struct, frozen=True):
    models: Sequence[ResolvedModel]
    devices: Sequence[Device]
    encoders: Sequence[EncoderSpec] = ()
    link_route: LinkRoute = "auto"
    host: HostMemory | None = None  # With None, the host is assumed to have enough memory.
    # The running models that keep their placement, by id. Only their KV caches and LoRA adapters may change.
    current: Mapping[str, ModelPlan] = {}
    current_encoders: Mapping[str, EncoderPlan] = {}  # those that keep their device, by key
    movable: Mapping[str, ModelPlan] = {}  # the running models that may move, but must keep their max_seq_len
    deferred: Sequence[AnyModel] = ()  # the on-demand models that are not loaded, which need room later
    max_contexts: Mapping[str, int] = {}  # The planner sets these limits itself, to leave that room.
    # Copies of the request share these, since remedies and evictions place the same models many times.
    footprints: dict[tuple[ModelSpec, Dtype], Footprint] = {}

    def with_models(self, models: Iterable[AnyModel]) -> "PlanRequest":
        """Replaces the models of every task."""
        models = list(models)
        return replace(
            self,
            models=[model for model in models if isinstance(model, ResolvedModel)],
            encoders=[model for model in models if isinstance(model, EncoderSpec)],
        )

    def footprint(self, spec: ModelSpec, dtype: Dtype) -> Footprint:
        if (footprint := self.footprints.get((spec, dtype))) is None:
            footprint = self.footprints[spec, dtype] = Footprint(spec, dtype)
        return footprint


class Demand(msgspec.Struct, frozen=True, dict=True):
    """What one model needs of the machine, with every setting that was left open turned into a number."""

    model: ResolvedModel
    spec: ModelSpec  # with the settings' overrides applied
    override_notes: tuple[str, ...]
    dtype: Dtype
    footprint: Footprint
    pools: PoolSizer
    group_size: int  # the largest among the layers' quantized matrices
    link_route: LinkRoute
    budgets: tuple[DeviceBudget, ...]  # before other models are counted
    reservation: Reservation
    current: ModelPlan | None
    is_running: bool  # It keeps its context, even if it has no current placement to keep.
    context_tokens: int  # the max_seq_len that a placement must hold
    max_context_tokens: int  # context_tokens is raised towards this as far as memory allows
    max_context_beside_deferred: int  # the same, or less if that leaves room for on-demand models
    max_cache_tokens: int  # for each replica
    sequences: float  # what the window pool and the state slots are sized for
    host_budget_bytes: float  # for all language models together
    has_host_cache: bool  # Its devices need memory for the copies.
    load_tokens: int = 0  # the KV cache that is set aside for those sequences
    offload_bounds: OffloadBounds | None = None  # None while all weights are to stay on the devices

    @property
    def settings(self) -> ModelSettings:
        return self.model.settings

    @cached_property
    def limits(self) -> EngineLimits:
        if self.current:
            return self.current.limits
        drafting = self.settings.draft_model
        draft_tokens = 0 if drafting.draft_mode == "mtp" and not self.spec.mtp else drafting.num_draft_tokens
        return self.pools.limits(self.context_tokens, draft_tokens, self.sequences)

    @cached_property
    def required_cache_tokens(self) -> int:
        settings = self.settings
        tokens = round_up_to_blocks(settings.cache_size or self.context_tokens) * _min_sequences(settings)
        return max(tokens, min(self.load_tokens, self.usable_cache_tokens))

    @property
    def has_own_memory(self) -> bool:
        """Nothing is gained by moving bytes to the host from a GPU that uses the host's memory."""
        return not any(budget.device.is_integrated for budget in self.budgets)

    @property
    def may_offload(self) -> bool:
        """Whether expert_offload is set, and has anything to work on."""
        if not (self.settings.expert_offload and self.has_own_memory):
            return False
        return bool(self.spec.moe or lookup_tables(self.spec, self.spec.full_shard))

    @property
    def leaves_room(self) -> bool:
        """Whether the context stops short for the sake of on-demand models."""
        return self.context_tokens == self.max_context_beside_deferred < self.max_context_tokens

    @property
    def usable_cache_tokens(self) -> int:
        """More KV cache than this would stay empty, even if all sequences were of full length."""
        limits, sequences = self.limits, self.limits.max_batch_size
        if limits.window_tokens:
            sequences = min(sequences, 1 + full_length_sequences(limits, self.spec.sliding_window))
        return min(self.max_cache_tokens, sequences * round_up_to_blocks(self.context_tokens))

    @property
    def useful_context_tokens(self) -> int:
        """The KV cache that one request with a useful context needs."""
        tokens = min(USEFUL_TOKENS, self.max_context_tokens)
        return max(self.required_cache_tokens, tokens * _min_sequences(self.settings))

    @property
    def useful_cache_tokens(self) -> int:
        """A useful KV cache holds several requests at once, or just one when optimizing for latency."""
        if self.settings.optimize_for == "latency":
            return self.useful_context_tokens
        return max(self.required_cache_tokens, min(USEFUL_TOKENS, self.max_cache_tokens))

    @property
    def useful_limits(self) -> EngineLimits:
        """These have the windows and states for the requests that a useful KV cache holds."""
        if self.settings.optimize_for == "latency":
            return self.limits
        return self.with_sequences(USEFUL_TOKENS // TYPICAL_REQUEST_TOKENS).limits

    @cached_property
    def ample_cache_tokens(self) -> int:
        """Beyond this size, more KV cache is not worth making the shards unequal."""
        if self.offload_bounds:
            return self.required_cache_tokens
        busy_tokens = 2 * TYPICAL_REQUEST_TOKENS * self.settings.batch_limit
        longest_tokens = self.max_context_tokens * _min_sequences(self.settings)
        tokens = max(self.required_cache_tokens, longest_tokens, busy_tokens, self.pools.max_load_tokens)
        return round_up_to_blocks(min(tokens, self.max_cache_tokens))

    @cached_property
    def max_tp_size(self) -> int:
        """Experts can be split along either of their two axes."""
        spec, sizes = self.spec, [self.spec.vocab_size // self.vocab_alignment]
        for axis in spec.axes:
            if axis.name in ("heads", "linear_heads"):
                sizes.append(axis.size)
            elif axis.name == "intermediate":
                sizes.append(axis.size // self.alignment(axis))
            elif axis.name == "expert_intermediate" and spec.moe:
                sizes.append(max(axis.size // self.alignment(axis), spec.moe.num_experts))
        return max(1, min(sizes))

    @cached_property
    def weights_bytes(self) -> int:
        """The least that one replica's weights take of its devices, with LoRA adapters and a draft model."""
        shard = self.spec.full_shard
        weights_bytes = self.shard_weights_bytes(shard) + self.footprint.leader_weights_bytes
        if self.offload_bounds:
            sizer = self.offload_sizer(shard)
            weights_bytes -= sizer.saved_bytes(sizer.largest(self.offload_bounds))
        return weights_bytes

    @cached_property
    def cache_cost(self) -> CacheCost:
        """The caches of one replica, including the draft model's."""
        return self.footprint.cache_cost(self.spec.full_shard)

    @cached_property
    def vocab_alignment(self) -> int:
        return self.alignment(main_ffn_axis(self.spec))

    def alignment(self, axis: Axis) -> int:
        """Whole quantization groups take the least memory, but are not worth shards of very unequal size."""
        return self.group_size if 0 < 32 * self.group_size <= min(axis.size, self.spec.vocab_size) else 1

    def shard_weights_bytes(self, shard: Shard) -> int:
        """Includes the shard's part of the LoRA adapters, but not the draft model."""
        return self.footprint.weights_bytes(shard) + self.footprint.lora_bytes(shard)

    def offload_sizer(self, shard: Shard) -> OffloadSizer:
        return OffloadSizer(self.footprint, shard)

    def with_context(self, tokens: int) -> "Demand":
        """Raises max_seq_len as far as allowed. Beyond a useful context, it brings a useful batch along."""
        tokens = min(tokens, self.max_context_beside_deferred)
        if self.offload_bounds and self.may_offload:  # Beside a fixed count of layers, memory may be left.
            tokens = min(tokens, LONG_CONTEXT_TOKENS)
        if self.is_running or tokens <= self.context_tokens:
            return self
        longer = replace(self, context_tokens=tokens)
        return longer.with_sequences(self.pools.useful_sequences) if tokens > USEFUL_TOKENS else longer

    def with_sequences(self, sequences: float) -> "Demand":
        """Enlarges the pools, if the model has any and does not run yet."""
        sequences = min(sequences, self.pools.max_sequences)
        is_fixed = self.current or not self.pools.has_pools
        return self if is_fixed or sequences <= self.sequences else replace(self, sequences=sequences)

    def with_load(self, tokens: int) -> "Demand":
        """Sets aside this much KV cache, and enlarges the pools for the sequences that it comes with."""
        return replace(self.with_sequences(self.pools.sequences_for(tokens)), load_tokens=tokens)

    def with_min_limits(self) -> "Demand":
        if self.current:
            return self
        shortest = min(CONTEXT_STEP_TOKENS, self.max_context_tokens)
        context = self.context_tokens if self.settings.max_seq_len or self.is_running else shortest
        return replace(self, context_tokens=context, sequences=0)

    def with_offload(self, layers: int, as_needed: bool) -> "Demand":
        """Offloads the experts of the first `layers`. `as_needed` allows the others and the tables too."""
        candidates = moe_layers(self.spec) if self.has_own_memory else ()
        required = candidates[:layers]
        bounds = OffloadBounds(required, candidates if as_needed else required, as_needed)
        return replace(self, offload_bounds=bounds if required or as_needed else None)

    def with_offload_limits(self, tokens: int) -> "Demand":
        """The limits that come before the expert cache, which then leaves them no memory to grow."""
        longer = self.with_context(tokens)
        return longer.with_sequences(_OFFLOAD_SEQUENCES) if tokens > USEFUL_TOKENS else longer

    def without_host_cache(self) -> "Demand":
        return self if self.current else replace(self, has_host_cache=False)

    def with_image_tokens(self, tokens: int) -> "Demand":
        """Lowers an unset max_image_tokens, and with it the image encoder's scratch memory."""
        vision = self.spec.vision
        if self.current or not vision or self.settings.max_image_tokens or vision.max_tokens <= tokens:
            return self
        return self._with_vision(vision.with_max_tokens(tokens))

    def with_min_pools_for_vision(self) -> "Demand":
        return self if self.current or not self.spec.vision else replace(self, sequences=0)

    def without_vision(self) -> "Demand":
        if self.current or not self.spec.vision:
            return self
        return self._with_vision(None).with_sequences(self.pools.useful_sequences)

    def _with_vision(self, vision: Vision | None) -> "Demand":
        spec = replace(self.spec, vision=vision)
        pools = replace(self.pools, image_tokens=whole_image_tokens(spec))
        return replace(self, spec=spec, footprint=Footprint(spec, self.dtype), pools=pools)

    def without_mtp(self) -> "Demand":
        if self.current or not self.spec.mtp:
            return self
        spec = replace(self.spec, mtp=None)
        pools = replace(self.pools, has_state=spec.has_state)
        return replace(self, spec=spec, footprint=Footprint(spec, self.dtype), pools=pools)


def derive_demands(request: PlanRequest, reservation: Reservation) -> list[Demand]:
    return [derive_demand(model, request, reservation) for model in request.models]


def derive_demand(
    model: ResolvedModel, request: PlanRequest, reservation: Reservation = NO_RESERVATION
) -> Demand:
    settings, current = model.settings, request.current.get(model.id)
    running = current or request.movable.get(model.id)
    spec, override_notes = apply_overrides(model.spec, settings)
    if spec.draft and spec.draft.has_recurrent_layers:
        raise GpuloomError(
            f"The draft model of {model.id} has recurrent layers, which a draft model cannot have. "
            "Remove draft_model_name, and set draft_mode: mtp or ngram."
        )
    if current and spec.mtp and not current.spec.mtp:
        spec = replace(spec, mtp=None)
    if current and spec.vision:
        spec = replace(spec, vision=current.spec.vision)
    budgets = device_budgets(settings, request.devices)
    dtype, on_host = choose_dtype(settings, spec, [own.device for own in budgets]), runs_on_host(budgets)
    if dtype == "float32" and all(own.device.kind == "cpu" for own in budgets):
        spec = _keeping_16_bits(spec)
    footprint = request.footprint(spec, dtype)
    cache_cost = footprint.cache_cost(spec.full_shard)

    max_context, sequences = settings.max_seq_len or spec.max_position_embeddings, _min_sequences(settings)
    max_cache = max(settings.batch_limit, sequences) * round_up_to_blocks(max_context)
    if settings.cache_size:
        max_cache = round_up_to_blocks(settings.cache_size)
    elif on_host:
        modest_cache = CPU_CACHE_BYTES // cache_cost.token_bytes // CONTEXT_STEP_TOKENS * CONTEXT_STEP_TOKENS
        one_request = sequences * round_up_to_blocks(settings.max_seq_len or min(max_context, USEFUL_TOKENS))
        max_cache = min(max_cache, max(modest_cache, one_request))
    max_context = min(max_context, max_cache // sequences)
    beside_deferred = min(max_context, request.max_contexts.get(model.id, max_context))
    if running and running.leaves_room:
        beside_deferred = running.limits.max_seq_len
    context = max_context if settings.max_seq_len else min(beside_deferred, USEFUL_TOKENS)
    pools = PoolSizer.of(spec, settings, cache_cost, max_context, max_cache, on_host)
    demand = Demand(
        model=model,
        spec=spec,
        override_notes=override_notes,
        dtype=dtype,
        footprint=footprint,
        pools=pools,
        group_size=max((own.group_size for layer in footprint.kinds for _, own in layer.formats), default=0),
        link_route=request.link_route,
        budgets=budgets,
        reservation=reservation,
        current=current,
        is_running=running is not None,
        context_tokens=running.limits.max_seq_len if running else context,
        max_context_tokens=max_context,
        max_context_beside_deferred=beside_deferred,
        max_cache_tokens=max_cache,
        sequences=pools.useful_sequences,
        host_budget_bytes=host_budget_bytes(request.host, request.devices) - reservation.host_bytes,
        has_host_cache=any(own.host_cache != NO_HOST_CACHE for own in current.replicas)
        if current
        else any(host_cache_bytes(settings, spec)),
    )
    if current:
        offloads = any(shard.offload != NO_OFFLOAD for own in current.replicas for shard in own.shards)
        return demand.with_offload(0, as_needed=True) if offloads else demand
    layers = settings.cpu_moe_offload_layers
    return demand.with_offload(layers, demand.may_offload) if layers and spec.moe else demand


def _keeping_16_bits(spec: ModelSpec) -> ModelSpec:
    keeps = spec.checkpoint_dtype != "float32" and not spec.has_wider_matrices
    return replace(spec, keeps_16_bits=keeps, draft=spec.draft and _keeping_16_bits(spec.draft))


def choose_dtype(settings: ModelSettings, spec: ModelSpec, devices: Sequence[Device]) -> Dtype:
    if settings.dtype != "auto":
        return settings.dtype
    if any(device.kind == "cpu" for device in devices):
        return "float32"
    if any(device.lacks_bfloat16 for device in devices):
        return "float16"
    if spec.checkpoint_dtype == "float16" and not spec.family.overflows_float16:
        return "float16"
    return "bfloat16"


def host_cache_bytes(settings: ModelSettings, spec: ModelSpec) -> tuple[int, int]:
    """The host memory that the settings ask for: for KV cache blocks, and for recurrent states."""
    memory = settings.memory
    return memory.sysmem_kv_cache * MIB, memory.sysmem_recurrent_cache * MIB if spec.has_state else 0


def runs_on_host(budgets: Sequence[DeviceBudget]) -> bool:
    return any(budget.device.is_host for budget in budgets)


def _min_sequences(settings: ModelSettings) -> int:
    """The full-length sequences that the KV cache must hold. Guidance adds a negative sequence."""
    return 2 if settings.use_cfg and not settings.cache_size else 1


def main_ffn_axis(spec: ModelSpec) -> Axis:
    """The channels of an expert, or of the first MLP if there are no experts."""
    return spec.moe.axes[1] if spec.moe else next(layer.ffn.axes[0] for layer in spec.layers if layer.ffn)
