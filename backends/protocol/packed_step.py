"""A step's inputs packed into one int32 buffer, for one message to each worker and one copy to its device."""

from array import array
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import msgspec

T = TypeVar("T")

NO_SLOT = -1

_ALIGNMENT = 4  # in elements; Triton compiles another kernel for a pointer that is not 16-byte aligned


class StepInputs(NamedTuple, Generic[T]):
    """A sequence's tokens are consecutive, and the sequences with one token (decodes) come first."""

    token_ids: T  # per token
    prev_sample_indices: T  # per token: the previous step's sample that supplies its id, or -1
    positions: T  # per token, for RoPE; with M-RoPE they fall behind its place in the sequence
    rope_lengths: T  # per token: a lower bound on its sequence's length, for RoPE that depends on the length
    lora_ids: T  # per token; see lora_ids.py
    slot_mapping: T  # per token: block * BLOCK_TOKENS + offset, or NO_SLOT for padding
    window_slot_mapping: T  # the same in the sliding-window pool
    logits_indices: T  # the tokens whose logits are wanted
    query_start_loc: T  # per sequence, and one more: the index of its first token
    seq_lens: T  # per sequence, including this step's tokens; 0 for padding
    block_table_starts: T  # per sequence: where its table begins in `block_tables`
    # The same in the sliding-window pool. Blocks before the window are left out, so this is where the table
    # would begin if they were not. It may be negative, and a kernel must not read those entries.
    window_table_starts: T
    # Per sequence: the slot whose recurrent state precedes its tokens (NO_SLOT for a state of zeros), and
    # the slot that gets the state after them (NO_SLOT to discard it). They may be the same. A decode whose
    # source is the target of the decode before it verifies a draft token, and must run after it. Apart from
    # that, no slot that one sequence writes is read or written by another in the same step.
    state_sources: T
    state_targets: T
    decode_groups: T  # per sequence: the fields of a `GroupMember`
    block_tables: T


class GroupMember(NamedTuple):
    """A row of the list of decodes, in which those that read the same keys are adjacent.

    Attention reads a group's keys once. A decode may be in two groups: with the decodes that share a prefix
    with it, and, for the keys after that, with its own sequence's draft tokens. Zeros mean no sharing.
    """

    offset: int  # the decode's index in the step, minus this row's index
    prefix_len: int  # in tokens
    prefix_before: int  # how many of the rows before this one share the prefix
    prefix_after: int
    sequence_before: int  # how many of the rows before this one belong to the same sequence
    sequence_after: int


class ImageToken(NamedTuple, Generic[T]):
    token_index: T  # in the step
    row: T  # in its image
    column: T
    following: T  # how many of its image's positions come after it


class StepImages(msgspec.Struct, frozen=True):
    tokens: bytes  # int32: the fields of an `ImageToken` for each
    # In the model's dtype: each one's embedding and deepstack outputs. A stage that reads none gets none.
    embeddings: bytes


class PackedStep(msgspec.Struct, frozen=True, tag=True):
    num_tokens: int
    num_seqs: int
    num_decodes: int
    max_prefill_len: int
    num_logits: int
    uses_prev_samples: bool
    has_lora: bool
    wants_hidden_states: bool  # for pooling
    data: bytes
    # Recurrent states to save inside prefills: the index of the first token after the state, and its slot.
    # They ascend, and none is at a sequence's first token.
    snapshots: tuple[tuple[int, int], ...] = ()
    images: StepImages | None = None  # Such a step runs without a CUDA graph.
    # Whether the leader replaces its decodes on the device, with a `DecodeChoice`, and broadcasts the result.
    is_provisional: bool = False


@lru_cache
def input_slices(num_tokens: int, num_seqs: int) -> StepInputs[slice]:
    """Offsets depend only on these two sizes, so a CUDA graph finds each input where it was at capture."""
    slices, start = [], 0
    for size in (*[num_tokens] * 8, num_seqs + 1, *[num_seqs] * 5, len(GroupMember._fields) * num_seqs):
        slices.append(slice(start, start + size))
        start += -(-size // _ALIGNMENT) * _ALIGNMENT
    slices.append(slice(start, None))
    return StepInputs(*slices)


def pack_inputs(
    inputs: "StepInputs[array[int]]",
    num_decodes: int,
    pools: bool = False,
    snapshots: tuple[tuple[int, int], ...] = (),
) -> PackedStep:
    """An input that is too short is padded: with NO_SLOT for window and state slots, and otherwise with 0."""
    num_tokens, num_seqs = len(inputs.token_ids), len(inputs.seq_lens)
    slices = input_slices(num_tokens, num_seqs)
    data = array("i", bytes(4 * slices.block_tables.start))
    for part in (slices.window_slot_mapping, slices.state_sources, slices.state_targets):
        data[part] = array("i", [NO_SLOT]) * (part.stop - part.start)
    for part, values in zip(slices, inputs, strict=True):
        data[part.start : part.start + len(values)] = values
    starts = inputs.query_start_loc
    return PackedStep(
        num_tokens=num_tokens,
        num_seqs=num_seqs,
        num_decodes=num_decodes,
        max_prefill_len=max((starts[i + 1] - starts[i] for i in range(num_decodes, num_seqs)), default=0),
        num_logits=len(inputs.logits_indices),
        uses_prev_samples=max(inputs.prev_sample_indices) >= 0,
        has_lora=bool(inputs.lora_ids),
        wants_hidden_states=pools,
        data=data.tobytes(),
        snapshots=snapshots,
    )
