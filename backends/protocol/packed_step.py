"""A step as one buffer of int32: one message to each worker, and one copy to each device."""

from array import array
from typing import Generic, NamedTuple, TypeVar

import msgspec

Part = TypeVar("Part")

_ALIGNMENT = 4  # elements; Triton compiles another kernel for a pointer that is not on 16 bytes


class StepInputs(NamedTuple, Generic[Part]):
    """A row is one token. A sequence's rows are consecutive, and sequences of one row come first."""

    token_ids: Part  # per row
    prev_sample_indices: Part  # per row: take the token from this draw of the step before, unless -1
    positions: Part  # per row
    rope_lengths: Part  # per row: its sequence's length as RoPE sees it, if that matters and is more
    lora_ids: Part  # per row: its adapters, as mixes.py numbers them
    slot_mapping: Part  # per row: page * PAGE_TOKENS + offset; -1 for a row that only pads
    logits_indices: Part  # the rows whose logits are wanted
    query_start_loc: Part  # per sequence, and one more
    seq_lens: Part  # per sequence, this step's rows included; 0 for padding
    block_table_starts: Part  # per sequence: where its pages begin in `pages`
    block_tables: Part


class PackedStep(msgspec.Struct, frozen=True, tag=True):
    num_tokens: int
    num_seqs: int
    num_decodes: int
    max_prefill_len: int
    num_logits: int
    uses_prev_samples: bool  # some row has a source row
    has_lora: bool  # some row has adapters
    wants_hidden_states: bool  # hidden states are wanted, and not only logits
    data: bytes


def input_slices(rows: int, sequences: int) -> StepInputs[slice]:
    """Offsets depend on these two sizes alone, so a CUDA graph finds each section where it was captured."""
    slices, start = [], 0
    for size in (*[rows] * 7, sequences + 1, sequences, sequences):
        slices.append(slice(start, start + size))
        start += -(-size // _ALIGNMENT) * _ALIGNMENT
    slices.append(slice(start, None))
    return StepInputs(*slices)


def pack_inputs(sections: "StepInputs[array[int]]", decode_rows: int, pools: bool = False) -> PackedStep:
    rows, sequences = len(sections.token_ids), len(sections.seq_lens)
    slices = input_slices(rows, sequences)
    data = array("i", bytes(4 * slices.block_tables.start))
    for place, section in zip(slices, sections, strict=True):
        data[place.start : place.start + len(section)] = section
    starts = sections.query_start_loc
    return PackedStep(
        num_tokens=rows,
        num_seqs=sequences,
        num_decodes=decode_rows,
        max_prefill_len=max((starts[i + 1] - starts[i] for i in range(decode_rows, sequences)), default=0),
        num_logits=len(sections.logits_indices),
        uses_prev_samples=max(sections.prev_sample_indices) >= 0,
        has_lora=bool(sections.lora_ids),
        wants_hidden_states=pools,
        data=data.tobytes(),
    )
