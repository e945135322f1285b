"""What a model asks of the machine, with every setting that was left open turned into a number."""

from collections.abc import Sequence
from math import lcm

import msgspec

from loaders.devices.device import GIB, Device
from loaders.models.shard import Shard
from loaders.models.spec import ModelSpec
from loaders.planner import memory
from loaders.planner.budget import Room, allowed_rooms
from loaders.planner.embedding import NO_SEAT, Seat
from loaders.planner.memory import StackedRanks, lora_bytes, stacked_ranks
from loaders.planner.plan import BLOCK_TOKENS, Dtype, EngineLimits, ModelPlan, blocks_for
from loaders.settings.model import ModelSettings
from loaders.settings.overrides import apply_overrides

SHORTEST_CONTEXT_TOKENS = 256  # an unset max_seq_len is lowered in steps of this, and never below it
USEFUL_TOKENS = 8192  # a context or a cache below this is a last resort
TYPICAL_REQUEST_TOKENS = 1024
CPU_CACHE_BYTES = GIB  # the host's memory is not ours alone, so the cache does not take what is left


class ModelToPlan(msgspec.Struct, frozen=True):
    settings: ModelSettings
    spec: ModelSpec
    alignment: int = 1  # channel and vocabulary edges must be multiples of this, as for quantization groups
    links_through_host: bool = False  # NCCL will not be loaded
    standing: ModelPlan | None = None  # how it runs now, if it is to stay so; only caches and adapters change


class Demand(msgspec.Struct, frozen=True):
    settings: ModelSettings
    spec: ModelSpec  # as the settings make it
    notes: tuple[str, ...]  # on what they made of it
    alignment: int
    links_through_host: bool
    rooms: tuple[Room, ...]  # its budgets, before other models are counted
    dtype: Dtype
    context_tokens: int  # the max_seq_len that a placement must hold
    longest_context_tokens: int  # what that is raised to, as far as there is room
    largest_cache_tokens: int  # of each replica
    standing: ModelPlan | None
    adapter_ranks: StackedRanks
    draft_weights_bytes: int
    draft_token_bytes: int
    seat: Seat  # the embedding model's, which all language models give way to

    @property
    def limits(self) -> EngineLimits:
        settings = self.settings
        num_draft_tokens = settings.draft_model.num_draft_tokens
        return EngineLimits(
            self.context_tokens, settings.max_batch_size, settings.chunk_size, num_draft_tokens
        )

    @property
    def required_cache_tokens(self) -> int:
        return whole_pages(self.settings.cache_size or self.context_tokens) * _cached_contexts(self.settings)

    @property
    def useful_context_tokens(self) -> int:
        """The cache that a context of useful length takes."""
        tokens = min(USEFUL_TOKENS, self.longest_context_tokens)
        return max(self.required_cache_tokens, tokens * _cached_contexts(self.settings))

    @property
    def useful_cache_tokens(self) -> int:
        """Enough for several requests at once, unless the owner cares for the speed of one."""
        if self.settings.optimize_for == "latency":
            return self.useful_context_tokens
        return max(self.required_cache_tokens, min(USEFUL_TOKENS, self.largest_cache_tokens))

    @property
    def ample_cache_tokens(self) -> int:
        """Beyond this, more cache is not worth shards of lopsided size."""
        busy_tokens = 2 * TYPICAL_REQUEST_TOKENS * self.settings.max_batch_size
        longest_tokens = self.longest_context_tokens * _cached_contexts(self.settings)
        tokens = max(self.required_cache_tokens, longest_tokens, busy_tokens)
        return whole_pages(min(tokens, self.largest_cache_tokens))

    @property
    def most_tensor_shards(self) -> int:
        narrowest = min(self.spec.intermediate_size, self.spec.vocab_size)
        return max(1, min(self.spec.num_heads, narrowest // self.alignment))

    @property
    def weights_bytes(self) -> int:
        """Of one copy, with its adapters and its draft."""
        return self.shard_weights_bytes(Shard.full(self.spec)) + self.draft_weights_bytes

    @property
    def token_bytes(self) -> int:
        own = memory.cache_bytes_per_token(self.spec, Shard.full(self.spec), self.dtype)
        return own + self.draft_token_bytes

    def shard_weights_bytes(self, shard: Shard) -> int:
        """With its share of the adapters, but without the draft."""
        adapters = lora_bytes(self.spec, self.adapter_ranks, shard, memory.element_bytes(self.dtype))
        return memory.weights_bytes(self.spec, shard, self.dtype) + adapters

    def with_context(self, tokens: int) -> "Demand":
        return msgspec.structs.replace(self, context_tokens=min(tokens, self.longest_context_tokens))

    def with_shortest_context(self) -> "Demand":
        fixed = self.settings.max_seq_len or self.standing
        return self if fixed else self.with_context(SHORTEST_CONTEXT_TOKENS)


def demand_of(model: ModelToPlan, devices: Sequence[Device], seat: Seat = NO_SEAT) -> Demand:
    settings = model.settings
    spec, notes = apply_overrides(model.spec, settings)
    rooms = allowed_rooms(settings, devices)
    dtype = choose_dtype(settings, spec, [room.device for room in rooms])

    longest = settings.max_seq_len or spec.max_position_embeddings
    draft_weights_bytes, draft_token_bytes = memory.draft_bytes(spec.draft, dtype)
    contexts = _cached_contexts(settings)
    largest_cache = max(settings.max_batch_size, contexts) * whole_pages(longest)
    if settings.cache_size:
        largest_cache = whole_pages(settings.cache_size)
    elif runs_on_host(rooms):
        token_bytes = memory.cache_bytes_per_token(spec, Shard.full(spec), dtype)
        token_bytes += draft_token_bytes
        modest = CPU_CACHE_BYTES // token_bytes // SHORTEST_CONTEXT_TOKENS * SHORTEST_CONTEXT_TOKENS
        one_request = contexts * whole_pages(settings.max_seq_len or min(longest, USEFUL_TOKENS))
        largest_cache = min(largest_cache, max(modest, one_request))
    longest = min(longest, largest_cache // contexts)
    context = longest if settings.max_seq_len else min(longest, USEFUL_TOKENS)
    if model.standing:
        context = model.standing.limits.max_seq_len
    return Demand(
        settings=settings,
        spec=spec,
        notes=notes,
        alignment=lcm(model.alignment, _group_alignment(spec)),
        links_through_host=model.links_through_host,
        rooms=rooms,
        dtype=dtype,
        context_tokens=context,
        longest_context_tokens=longest,
        largest_cache_tokens=largest_cache,
        standing=model.standing,
        adapter_ranks=stacked_ranks(spec),
        draft_weights_bytes=draft_weights_bytes,
        draft_token_bytes=draft_token_bytes,
        seat=seat,
    )


def _cached_contexts(settings: ModelSettings) -> int:
    """How many the cache must hold. Guidance runs a second sequence beside a request's own."""
    return 2 if settings.use_cfg and not settings.cache_size else 1


def _group_alignment(spec: ModelSpec) -> int:
    """Whole quantization groups are the cheapest to hold, but not worth shards of very unequal size."""
    group_size = spec.weight_format.group_size if spec.weight_format else 0
    return group_size if 0 < 32 * group_size <= min(spec.intermediate_size, spec.vocab_size) else 1


def whole_pages(tokens: int) -> int:
    return blocks_for(tokens) * BLOCK_TOKENS


def runs_on_host(rooms: Sequence[Room]) -> bool:
    return any(room.device.kind == "cpu" and not room.device.virtual for room in rooms)


def lacks_bfloat16(device: Device) -> bool:
    return device.kind == "cuda" and not device.generation.has_bfloat16


def choose_dtype(settings: ModelSettings, spec: ModelSpec, devices: Sequence[Device]) -> Dtype:
    if settings.dtype != "auto":
        return settings.dtype
    if any(device.kind == "cpu" for device in devices):
        return "float32"
    if any(map(lacks_bfloat16, devices)):
        return "float16"
    if spec.checkpoint_dtype == "float16" and not spec.family.overflows_float16:
        return "float16"
    return "bfloat16"
