"""The planner's input, and the numbers that it derives from each model's settings."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from loaders.devices.device import GIB, Device
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec
from loaders.planner import memory
from loaders.planner.budget import NO_RESERVATION, DeviceBudget, Reservation, device_budgets
from loaders.planner.plan import Dtype, EmbeddingPlan, EngineLimits, ModelPlan, round_up_to_blocks
from loaders.settings.hardware import LinkRoute
from loaders.settings.model import ModelSettings
from loaders.settings.overrides import apply_overrides
from loaders.sources.embedding import EmbeddingSpec
from loaders.sources.resolved import ResolvedModel

CONTEXT_STEP_TOKENS = 256  # an unset max_seq_len is lowered in steps of this size, and never below one step
TYPICAL_REQUEST_TOKENS = 1024
_USEFUL_TOKENS = 8192  # a smaller context or KV cache is a last resort
_CPU_CACHE_BYTES = GIB  # the host's memory is shared with other programs, so the KV cache does not fill it


class PlanRequest(msgspec.Struct, frozen=True):
    models: Sequence[ResolvedModel]
    devices: Sequence[Device]
    embedding: EmbeddingSpec | None = None
    link_route: LinkRoute = "auto"
    # The running models that keep their placement, by id. Only their KV caches and LoRA adapters may change.
    current: Mapping[str, ModelPlan] = {}
    current_embedding: EmbeddingPlan | None = None


class Demand(msgspec.Struct, frozen=True):
    """What one model needs of the machine, with every setting that was left open turned into a number."""

    model: ResolvedModel
    spec: ModelSpec  # with the settings' overrides applied
    override_notes: tuple[str, ...]
    dtype: Dtype
    alignment: int  # tensor-parallel shards split the MLP and the vocabulary at multiples of this
    links_through_host: bool  # NCCL will not be loaded
    budgets: tuple[DeviceBudget, ...]  # before other models are counted
    reservation: Reservation
    current: ModelPlan | None
    context_tokens: int  # the max_seq_len that a placement must hold
    max_context_tokens: int  # context_tokens is raised towards this as far as memory allows
    max_cache_tokens: int  # for each replica
    lora_ranks: memory.StackedRanks
    draft_weights_bytes: int
    draft_token_bytes: int

    @property
    def settings(self) -> ModelSettings:
        return self.model.settings

    @property
    def limits(self) -> EngineLimits:
        settings = self.settings
        draft_tokens = settings.draft_model.num_draft_tokens
        return EngineLimits(self.context_tokens, settings.max_batch_size, settings.chunk_size, draft_tokens)

    @property
    def required_cache_tokens(self) -> int:
        settings = self.settings
        return round_up_to_blocks(settings.cache_size or self.context_tokens) * _min_sequences(settings)

    @property
    def useful_context_tokens(self) -> int:
        """The KV cache that one request with a useful context needs."""
        tokens = min(_USEFUL_TOKENS, self.max_context_tokens)
        return max(self.required_cache_tokens, tokens * _min_sequences(self.settings))

    @property
    def useful_cache_tokens(self) -> int:
        """A useful KV cache holds several requests at once, or just one when optimizing for latency."""
        if self.settings.optimize_for == "latency":
            return self.useful_context_tokens
        return max(self.required_cache_tokens, min(_USEFUL_TOKENS, self.max_cache_tokens))

    @property
    def ample_cache_tokens(self) -> int:
        """Beyond this size, more KV cache is not worth making the shards unequal."""
        busy_tokens = 2 * TYPICAL_REQUEST_TOKENS * self.settings.max_batch_size
        longest_tokens = self.max_context_tokens * _min_sequences(self.settings)
        tokens = max(self.required_cache_tokens, longest_tokens, busy_tokens)
        return round_up_to_blocks(min(tokens, self.max_cache_tokens))

    @property
    def max_tp_size(self) -> int:
        narrowest = min(self.spec.intermediate_size, self.spec.vocab_size)
        return max(1, min(self.spec.num_heads, narrowest // self.alignment))

    @property
    def weights_bytes(self) -> int:
        """The weights of one replica, including its LoRA adapters and its draft model."""
        return self.shard_weights_bytes(Shard.full(self.spec)) + self.draft_weights_bytes

    @property
    def token_bytes(self) -> int:
        """The KV cache of one token in one replica, including the draft model's."""
        own_bytes = memory.cache_bytes_per_token(self.spec, Shard.full(self.spec), self.dtype)
        return own_bytes + self.draft_token_bytes

    def shard_weights_bytes(self, shard: Shard) -> int:
        """Includes the shard's part of the LoRA adapters, but not the draft model."""
        lora_bytes = memory.lora_bytes(self.spec, self.lora_ranks, shard, memory.element_bytes(self.dtype))
        return memory.weights_bytes(self.spec, shard, self.dtype) + lora_bytes

    def with_context(self, tokens: int) -> "Demand":
        return replace(self, context_tokens=min(tokens, self.max_context_tokens))

    def with_min_context(self) -> "Demand":
        is_fixed = self.settings.max_seq_len or self.current
        return self if is_fixed else self.with_context(CONTEXT_STEP_TOKENS)


def derive_demands(request: PlanRequest, reservation: Reservation) -> list[Demand]:
    return [derive_demand(model, request, reservation) for model in request.models]


def derive_demand(
    model: ResolvedModel, request: PlanRequest, reservation: Reservation = NO_RESERVATION
) -> Demand:
    settings, current = model.settings, request.current.get(model.id)
    spec, override_notes = apply_overrides(model.spec, settings)
    budgets = device_budgets(settings, request.devices)
    dtype = choose_dtype(settings, spec, [budget.device for budget in budgets])
    draft_weights_bytes, draft_token_bytes = memory.draft_bytes(spec.draft, dtype)

    max_context, sequences = settings.max_seq_len or spec.max_position_embeddings, _min_sequences(settings)
    max_cache = max(settings.max_batch_size, sequences) * round_up_to_blocks(max_context)
    if settings.cache_size:
        max_cache = round_up_to_blocks(settings.cache_size)
    elif runs_on_host(budgets):
        token_bytes = memory.cache_bytes_per_token(spec, Shard.full(spec), dtype) + draft_token_bytes
        modest_cache = _CPU_CACHE_BYTES // token_bytes // CONTEXT_STEP_TOKENS * CONTEXT_STEP_TOKENS
        one_request = sequences * round_up_to_blocks(settings.max_seq_len or min(max_context, _USEFUL_TOKENS))
        max_cache = min(max_cache, max(modest_cache, one_request))
    max_context = min(max_context, max_cache // sequences)
    context = max_context if settings.max_seq_len else min(max_context, _USEFUL_TOKENS)
    return Demand(
        model=model,
        spec=spec,
        override_notes=override_notes,
        dtype=dtype,
        alignment=_alignment(spec),
        links_through_host=request.link_route == "host",
        budgets=budgets,
        reservation=reservation,
        current=current,
        context_tokens=current.limits.max_seq_len if current else context,
        max_context_tokens=max_context,
        max_cache_tokens=max_cache,
        lora_ranks=memory.stacked_ranks(spec),
        draft_weights_bytes=draft_weights_bytes,
        draft_token_bytes=draft_token_bytes,
    )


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


def runs_on_host(budgets: Sequence[DeviceBudget]) -> bool:
    return any(budget.device.kind == "cpu" and not budget.device.virtual for budget in budgets)


def _min_sequences(settings: ModelSettings) -> int:
    """The full-length sequences that the KV cache must hold. Guidance adds a negative sequence."""
    return 2 if settings.use_cfg and not settings.cache_size else 1


def _alignment(spec: ModelSpec) -> int:
    """Whole quantization groups take the least memory, but are not worth shards of very unequal size."""
    group_size = spec.weight_format.group_size if spec.weight_format else 0
    return group_size if 0 < 32 * group_size <= min(spec.intermediate_size, spec.vocab_size) else 1
