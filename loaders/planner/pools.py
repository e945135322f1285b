"""Sizes the sliding-window pool and the recurrent state slots for a number of sequences.

Unlike the KV cache, these two are fixed while a model runs, so they are among its `EngineLimits`.
"""

import math

import msgspec
from msgspec.structs import replace

from loaders.devices.device import GIB
from loaders.models.spec import ModelSpec
from loaders.planner.memory import CacheCost
from loaders.planner.plan import BLOCK_TOKENS, EngineLimits, min_window_tokens, round_up_to_blocks
from loaders.settings.model import DEFAULT_CHUNK_SIZE, ModelSettings

TYPICAL_REQUEST_TOKENS = 1024
CPU_CACHE_BYTES = GIB  # The host's memory is shared with other programs, so no cache fills it.

_MIN_SPARE_SLOTS = 2
_USEFUL_SPARE_SLOTS = 4
_SNAPSHOTS_PER_CONVERSATION = 2
_MAX_DRAFTING_SEQUENCES = 8  # Drafts stop paying in larger batches.
_MAX_IDLE_CONVERSATIONS = 32
_CONVERSATION_TOKENS = 8192
_USEFUL_RECURRENT_SEQUENCES = 4
_USEFUL_WINDOWS = 2  # The room for a prefill chunk comes on top, and short requests can use that too.


class PoolSizer(msgspec.Struct, frozen=True):
    """Past `max_batch_size`, each further sequence is an idle conversation that stays in the prefix cache.

    A number of sequences may be fractional, so that a window pool grows in small steps. With 0 sequences,
    the pools are the smallest that the engine can run with.
    """

    settings: ModelSettings
    sliding_window: int  # 0 if no context is longer than the window
    has_state: bool
    has_recurrent_layers: bool  # An MTP head's state alone is too small to limit the batch.
    sequence_tokens: int  # the KV cache that each running sequence comes with
    sequence_bytes: int  # its window and its state
    max_sequences: int
    image_tokens: int  # as in `EngineLimits`
    default_chunk_size: int = DEFAULT_CHUNK_SIZE

    @classmethod
    def of(
        cls,
        spec: ModelSpec,
        settings: ModelSettings,
        cost: CacheCost,
        max_context_tokens: int,
        max_cache_tokens: int,
        on_host: bool,
    ) -> "PoolSizer":
        window = spec.sliding_window if spec.sliding_window < max_context_tokens else 0
        sequence_bytes = window * cost.window_token_bytes + cost.slot_bytes
        # Where a token is cheap beside a sequence's fixed bytes, a third of the memory goes to tokens.
        tokens = max(2 * TYPICAL_REQUEST_TOKENS, sequence_bytes // (2 * cost.full_token_bytes or 1))
        idle = min(_MAX_IDLE_CONVERSATIONS, max_cache_tokens // _CONVERSATION_TOKENS)
        max_sequences = settings.batch_limit + idle
        if on_host and spec.has_state:
            modest = CPU_CACHE_BYTES // (_SNAPSHOTS_PER_CONVERSATION * cost.slot_bytes)
            max_sequences = min(max_sequences, max(modest, _USEFUL_RECURRENT_SEQUENCES))
        tokens = min(tokens, max_context_tokens)
        image_tokens = whole_image_tokens(spec)
        states = spec.has_state, spec.has_recurrent_layers
        return cls(settings, window, *states, tokens, sequence_bytes, max_sequences, image_tokens)

    @property
    def has_pools(self) -> bool:
        return self.sequence_bytes > 0

    @property
    def useful_sequences(self) -> int:
        """Memory goes to this many sequences before it goes to a long context."""
        useful = _USEFUL_RECURRENT_SEQUENCES if self.has_state else _USEFUL_WINDOWS
        return min(useful, self.max_sequences) if self.has_pools else 0

    @property
    def max_load_tokens(self) -> int:
        """The KV cache that `max_sequences` come with, or 0 if there are no pools."""
        if not self.has_pools:
            return 0
        running = min(self.max_sequences, self.settings.batch_limit)
        return running * self.sequence_tokens + (self.max_sequences - running) * _CONVERSATION_TOKENS

    def sequences_for(self, load_tokens: int) -> float:
        running = min(load_tokens / self.sequence_tokens, self.settings.batch_limit)
        idle = max(0, load_tokens - self.settings.batch_limit * self.sequence_tokens) / _CONVERSATION_TOKENS
        return min(running + idle, self.max_sequences)

    def limits(self, context_tokens: int, draft_tokens: int, sequences: float) -> EngineLimits:
        settings = self.settings
        follows_memory = self.has_recurrent_layers and not settings.max_batch_size
        batch = (
            max(1, min(int(sequences), self.settings.batch_limit))
            if follows_memory
            else self.settings.batch_limit
        )
        chunk_size = settings.chunk_size or self.default_chunk_size
        limits = EngineLimits(context_tokens, batch, chunk_size, draft_tokens, image_tokens=self.image_tokens)
        if self.has_state:
            limits = replace(limits, state_slots=max(2, batch) + self._spare_slots(limits, int(sequences)))
        if window := self.sliding_window:
            branches = 2 if settings.use_cfg else 1
            further_tokens = max(0, sequences - branches) * _window_span(window)
            tokens = branches * min_window_tokens(window, limits.max_step_tokens) + int(further_tokens)
            tokens = max(tokens, 2 * _window_span(window))  # Guidance also works without use_cfg.
            limits = replace(limits, window_tokens=round_up_to_blocks(tokens))
        return limits

    def _spare_slots(self, limits: EngineLimits, sequences: int) -> int:
        """Snapshots and draft tokens also take the slots of sequences that are not running."""
        if not sequences:
            return _MIN_SPARE_SLOTS
        running = min(sequences, limits.max_batch_size)
        snapshots = max(_USEFUL_SPARE_SLOTS, running // 2)
        snapshots += (sequences - running) * _SNAPSHOTS_PER_CONVERSATION
        drafting = min(math.ceil(sequences / 4), running, _MAX_DRAFTING_SEQUENCES)
        return snapshots + min(drafting * limits.draft_tokens, limits.max_verify_tokens)


def whole_image_tokens(spec: ModelSpec) -> int:
    """The largest image that must be prefilled in one step, because its tokens attend both ways."""
    return spec.vision.max_tokens if spec.vision and spec.vision.bidirectional else 0


def full_length_sequences(limits: EngineLimits, sliding_window: int) -> int:
    """The most sequences that the window pool lets run at once, when each is longer than the window."""
    return limits.window_tokens // _window_span(sliding_window)


def max_batch_within(cost: CacheCost, cache_bytes: int, settings: ModelSettings, limits: EngineLimits) -> int:
    """The max_batch_size that a recurrent model could be set to, at the cost of an unset max_seq_len.

    Each sequence needs its state, and KV cache for a typical request.
    """
    cache_bytes -= _USEFUL_SPARE_SLOTS * cost.slot_bytes
    tokens = settings.cache_size or settings.max_seq_len or min(limits.max_seq_len, _CONVERSATION_TOKENS)
    context_bytes = (2 if settings.use_cfg and not settings.cache_size else 1) * tokens * cost.token_bytes
    sequence_bytes = cost.sequence_bytes(TYPICAL_REQUEST_TOKENS, sliding_window=0)
    return min((cache_bytes - context_bytes) // cost.slot_bytes, cache_bytes // sequence_bytes)


def _window_span(sliding_window: int) -> int:
    """A window begins and ends inside a block."""
    return round_up_to_blocks(sliding_window) + 2 * BLOCK_TOKENS
