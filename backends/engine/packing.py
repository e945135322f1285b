"""Writes a scheduled step out as the numbers that devices need."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence

import numpy

from backends.engine.sequence import Step
from backends.model.layout import PackedStep, Sections, join_sections
from loaders.planning.plan import PAGE_TOKENS, pages_for


def pack_step(step: Step, graph_rows: Sequence[int]) -> PackedStep:
    """Call before scheduling again. A step that only decodes is padded to the next of `graph_rows`.

    Logit rows are those of the draws, and then those that score prompts, both in the order of the chunks.
    """
    sections = _empty_sections()
    token_ids, source_rows, positions, _, _, slots, logit_rows, row_starts, lengths, page_starts, pages = (
        sections
    )
    scored_rows, pools, previous, first_page = array("i"), False, None, 0
    for chunk in step.chunks:
        sequence, start, stop = chunk.sequence, chunk.start, chunk.stop
        own_pages, first_row = sequence.pages, len(token_ids)
        row_starts.append(first_row)
        lengths.append(stop)
        if sequence is not previous:  # rows of one sequence share its page table
            previous, first_page = sequence, len(pages)
        page_starts.append(first_page)
        pages.extend(own_pages[len(pages) - first_page : pages_for(stop)])
        if stop - start == 1:
            if chunk.guesses:
                token_ids.append(chunk.guesses[-1])
            else:
                token_ids.append(sequence.tokens[start] if chunk.source_row < 0 else 0)
            source_rows.append(chunk.source_row)
            positions.append(start)
            slots.append(own_pages[start // PAGE_TOKENS] * PAGE_TOKENS + start % PAGE_TOKENS)
        else:
            token_ids.extend(sequence.tokens[start:stop])
            source_rows.extend(array("i", [-1]) * (stop - start))
            positions.frombytes(numpy.arange(start, stop, dtype=numpy.int32).tobytes())
            slots.frombytes(_slots(own_pages, start, stop))
        if sequence.rope_tokens:
            _mark_rows(sections.least_lengths, first_row, stop - start, sequence.rope_tokens)
        if sequence.mix:
            _mark_rows(sections.mixes, first_row, stop - start, sequence.mix)
        if chunk.draws:
            logit_rows.append(len(token_ids) - 1)
        if chunk.scored and sequence.request.pooling:
            pools = True
        elif chunk.scored:
            scored_rows.extend(first_row + position - start for position in chunk.scored)
    logit_rows.extend(scored_rows)

    decode_rows = step.decode_rows
    if decode_rows == len(step.chunks) and graph_rows and decode_rows <= graph_rows[-1]:
        decode_rows = graph_rows[bisect_left(graph_rows, decode_rows)]
        for _ in range(decode_rows - step.decode_rows):
            _append_made_up_sequence(sections, rows=1, context_length=0)
    row_starts.append(len(token_ids))
    return join_sections(sections, decode_rows, pools)


def made_up_step(decode_rows: int, prefill_rows: int = 0, context_length: int = 0) -> PackedStep:
    """A step for warming up, with logits for every row. It reads page 0 and writes nothing to the cache."""
    sections = _empty_sections()
    for _ in range(decode_rows):
        _append_made_up_sequence(sections, rows=1, context_length=1)
    if prefill_rows:
        _append_made_up_sequence(sections, prefill_rows, max(prefill_rows, context_length))
    sections.row_starts.append(len(sections.token_ids))
    sections.logit_rows.extend(range(len(sections.token_ids)))
    sections.pages.extend([0] * pages_for(max(sections.context_lengths)))
    return join_sections(sections, decode_rows)


def _mark_rows(section: "array[int]", first_row: int, rows: int, value: int) -> None:
    """Other rows stay 0."""
    section.extend([0] * (first_row - len(section)) + [value] * rows)


def _slots(pages: "array[int]", start: int, stop: int) -> bytes:
    numbers, offsets = numpy.divmod(numpy.arange(start, stop, dtype=numpy.int32), PAGE_TOKENS)
    return bytes(numpy.array(pages, numpy.int32)[numbers] * PAGE_TOKENS + offsets)


def _empty_sections() -> "Sections[array[int]]":
    return Sections(*(array("i") for _ in Sections._fields))


def _append_made_up_sequence(sections: "Sections[array[int]]", rows: int, context_length: int) -> None:
    sections.row_starts.append(len(sections.token_ids))
    sections.context_lengths.append(context_length)
    sections.page_starts.append(0)
    sections.token_ids.extend([0] * rows)
    sections.source_rows.extend([-1] * rows)
    sections.positions.extend(range(rows))
    sections.slots.extend([-1] * rows)
