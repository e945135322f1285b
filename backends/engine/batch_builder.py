"""Builds a step's model inputs on the host: token ids, positions, slot mapping and block tables."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence

import numpy

from backends.protocol.packed_step import PackedStep, StepInputs, pack_inputs
from backends.scheduler.sequence import Step
from loaders.planner.plan import BLOCK_TOKENS, blocks_for


def pack_step(step: Step, graph_sizes: Sequence[int]) -> PackedStep:
    """Call this before scheduling again. A decode-only step is padded to the next CUDA graph's size.

    The logits will have a row for each sampling chunk, and then one for each position with a prompt logprob.
    """
    sections = _empty_sections()
    token_ids, sources, positions, _, _, slots, logit_indices, starts, lengths, table_starts, tables = (
        sections
    )
    scored_indices, pools, previous, table_start = array("i"), False, None, 0
    for chunk in step.chunks:
        sequence, start, stop = chunk.sequence, chunk.start, chunk.stop
        block_table, offset = sequence.block_table, len(token_ids)
        starts.append(offset)
        lengths.append(stop)
        if sequence is not previous:  # Adjacent chunks of one sequence share a block table.
            previous, table_start = sequence, len(tables)
        table_starts.append(table_start)
        tables.extend(block_table[len(tables) - table_start : blocks_for(stop)])
        if stop - start == 1:
            if chunk.draft_tokens:
                token_ids.append(chunk.draft_tokens[-1])
            else:
                token_ids.append(sequence.tokens[start] if chunk.source_index < 0 else 0)
            sources.append(chunk.source_index)
            positions.append(start)
            slots.append(block_table[start // BLOCK_TOKENS] * BLOCK_TOKENS + start % BLOCK_TOKENS)
        else:
            token_ids.extend(sequence.tokens[start:stop])
            sources.extend(array("i", [-1]) * (stop - start))
            positions.frombytes(numpy.arange(start, stop, dtype=numpy.int32).tobytes())
            slots.frombytes(_slot_mapping(block_table, start, stop))
        if sequence.rope_length:
            _fill(sections.rope_lengths, offset, stop - start, sequence.rope_length)
        if sequence.lora_id:
            _fill(sections.lora_ids, offset, stop - start, sequence.lora_id)
        if chunk.samples:
            logit_indices.append(len(token_ids) - 1)
        if chunk.scored and sequence.request.pooling:
            pools = True
        elif chunk.scored:
            scored_indices.extend(offset + position - start for position in chunk.scored)
    logit_indices.extend(scored_indices)

    num_decodes = step.num_decodes
    if num_decodes == len(step.chunks) and graph_sizes and num_decodes <= graph_sizes[-1]:
        num_decodes = graph_sizes[bisect_left(graph_sizes, num_decodes)]
        for _ in range(num_decodes - step.num_decodes):
            _append_dummy_sequence(sections, num_tokens=1, context_length=0)
    starts.append(len(token_ids))
    return pack_inputs(sections, num_decodes, pools)


def dummy_batch(num_decodes: int, prefill_tokens: int = 0, context_length: int = 0) -> PackedStep:
    """Builds a warm-up step with logits for every token. It reads block 0 and writes no KV cache."""
    sections = _empty_sections()
    for _ in range(num_decodes):
        _append_dummy_sequence(sections, num_tokens=1, context_length=1)
    if prefill_tokens:
        _append_dummy_sequence(sections, prefill_tokens, max(prefill_tokens, context_length))
    sections.query_start_loc.append(len(sections.token_ids))
    sections.logits_indices.extend(range(len(sections.token_ids)))
    sections.block_tables.extend([0] * blocks_for(max(sections.seq_lens)))
    return pack_inputs(sections, num_decodes)


def _fill(section: "array[int]", offset: int, count: int, value: int) -> None:
    """Writes into a per-token section that most steps leave empty. Skipped tokens get 0."""
    section.extend([0] * (offset - len(section)) + [value] * count)


def _slot_mapping(block_table: "array[int]", start: int, stop: int) -> bytes:
    indices, offsets = numpy.divmod(numpy.arange(start, stop, dtype=numpy.int32), BLOCK_TOKENS)
    return bytes(numpy.array(block_table, numpy.int32)[indices] * BLOCK_TOKENS + offsets)


def _empty_sections() -> "StepInputs[array[int]]":
    return StepInputs(*(array("i") for _ in StepInputs._fields))


def _append_dummy_sequence(sections: "StepInputs[array[int]]", num_tokens: int, context_length: int) -> None:
    sections.query_start_loc.append(len(sections.token_ids))
    sections.seq_lens.append(context_length)
    sections.block_table_starts.append(0)
    sections.token_ids.extend([0] * num_tokens)
    sections.prev_sample_indices.extend([-1] * num_tokens)
    sections.positions.extend(range(num_tokens))
    sections.slot_mapping.extend([-1] * num_tokens)
