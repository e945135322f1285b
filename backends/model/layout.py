"""A step as one buffer of int32: one message to each worker, and one copy to each device."""

from array import array
from typing import Generic, NamedTuple, TypeVar

import msgspec

Part = TypeVar("Part")

_ALIGNMENT = 4  # elements; Triton compiles another kernel for a pointer that is not on 16 bytes


class Sections(NamedTuple, Generic[Part]):
    """A row is one token. A sequence's rows are consecutive, and sequences of one row come first."""

    token_ids: Part  # per row
    source_rows: Part  # per row: take the token from this draw of the step before, unless -1
    positions: Part  # per row
    least_lengths: Part  # per row: its sequence's length as RoPE sees it, if that matters and is more
    mixes: Part  # per row: its adapters, as mixes.py numbers them
    slots: Part  # per row: page * PAGE_TOKENS + offset; -1 for a row that only pads
    logit_rows: Part  # the rows whose logits are wanted
    row_starts: Part  # per sequence, and one more
    context_lengths: Part  # per sequence, this step's rows included; 0 for padding
    page_starts: Part  # per sequence: where its pages begin in `pages`
    pages: Part


class PackedStep(msgspec.Struct, frozen=True, tag=True):
    rows: int
    sequences: int
    decode_rows: int
    longest_prefill: int
    logit_rows: int
    chained: bool  # some row has a source row
    adapted: bool  # some row has adapters
    pools: bool  # hidden states are wanted, and not only logits
    data: bytes


def section_slices(rows: int, sequences: int) -> Sections[slice]:
    """Offsets depend on these two sizes alone, so a CUDA graph finds each section where it was captured."""
    slices, start = [], 0
    for size in (*[rows] * 7, sequences + 1, sequences, sequences):
        slices.append(slice(start, start + size))
        start += -(-size // _ALIGNMENT) * _ALIGNMENT
    slices.append(slice(start, None))
    return Sections(*slices)


def join_sections(sections: "Sections[array[int]]", decode_rows: int, pools: bool = False) -> PackedStep:
    rows, sequences = len(sections.token_ids), len(sections.context_lengths)
    slices = section_slices(rows, sequences)
    data = array("i", bytes(4 * slices.pages.start))
    for place, section in zip(slices, sections, strict=True):
        data[place.start : place.start + len(section)] = section
    starts = sections.row_starts
    return PackedStep(
        rows=rows,
        sequences=sequences,
        decode_rows=decode_rows,
        longest_prefill=max((starts[i + 1] - starts[i] for i in range(decode_rows, sequences)), default=0),
        logit_rows=len(sections.logit_rows),
        chained=max(sections.source_rows) >= 0,
        adapted=bool(sections.mixes),
        pools=pools,
        data=data.tobytes(),
    )
