"""Builds a step's model inputs on the host: token ids, positions, block tables and slots."""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Sequence

import numpy
from msgspec.structs import replace

from backends.engine.decode_groups import group_decodes
from backends.protocol.packed_step import (
    NO_SLOT,
    ImageToken,
    PackedStep,
    StepImages,
    StepInputs,
    input_slices,
    pack_inputs,
)
from backends.scheduler.sequence import Chunk, Step
from loaders.planner.plan import BLOCK_TOKENS, EngineLimits, blocks_for


def max_packed_size(limits: EngineLimits) -> int:
    """Returns the most integers in a step within these limits."""
    # Guidance may exceed the limits by one token and one block table, and a warm-up by one block.
    tables_start = input_slices(limits.max_step_tokens + 1, limits.max_step_tokens + 1).block_tables.start
    table_size = blocks_for(limits.max_seq_len)
    tables_size = max(2, limits.max_batch_size) * (table_size + limits.window_blocks(table_size)) + 1
    return int(tables_start) + tables_size


def pack_step(step: Step, graph_sizes: Sequence[int]) -> PackedStep:
    """Pads a decode-only step to the next CUDA graph's size. Call this before scheduling another step.

    The logits will have a row for each sampling chunk, and then one for each position with a prompt logprob.
    """
    inputs = _empty_inputs()
    _add_block_tables(inputs, step.chunks)
    _add_decodes(inputs, step.chunks[: step.num_decodes])
    snapshots: list[tuple[int, int]] = []
    for chunk in step.chunks[step.num_decodes :]:
        offset = len(inputs.token_ids) - chunk.start
        snapshots += [(offset + position, slot) for position, slot in chunk.snapshots]
        _add_prefill(inputs, chunk)
    starts, logits_indices, scored_indices = [], [], list[int]()
    wants_hidden, end, has_images = False, 0, False
    for chunk in step.chunks:
        sequence, offset = chunk.sequence, end
        starts.append(offset)
        end += chunk.stop - chunk.start
        if sequence.rope_length:
            _fill(inputs.rope_lengths, offset, end - offset, sequence.rope_length)
        if sequence.lora_id:
            _fill(inputs.lora_ids, offset, end - offset, sequence.lora_id)
        if sequence.images:
            inputs.positions[offset:end] = array("i", sequence.images.rope_positions(chunk.start, chunk.stop))
            has_images |= bool(chunk.images)
        if chunk.samples:
            logits_indices.append(end - 1)
        if chunk.scored and sequence.request.pooling:
            wants_hidden = True
        elif chunk.scored:
            scored_indices += [offset + position - chunk.start for position in chunk.scored]
    _extend(inputs.query_start_loc, starts)
    _extend(inputs.logits_indices, logits_indices + scored_indices)
    if step.has_window:
        _add_window_tables(inputs, step.chunks)
    _extend(inputs.state_sources, [chunk.state_source for chunk in step.chunks])
    _extend(inputs.state_targets, [chunk.state_target for chunk in step.chunks])
    _extend(inputs.decode_groups, group_decodes(step.chunks[: step.num_decodes]))

    num_decodes = step.num_decodes
    if num_decodes == len(step.chunks) and graph_sizes and num_decodes <= graph_sizes[-1]:
        num_decodes = graph_sizes[bisect_left(graph_sizes, num_decodes)]
        for _ in range(num_decodes - step.num_decodes):
            _append_dummy_sequence(inputs, num_tokens=1, seq_len=0)
    inputs.query_start_loc.append(len(inputs.token_ids))
    packed = pack_inputs(inputs, num_decodes, wants_hidden, tuple(sorted(snapshots)))
    return replace(packed, images=_pack_images(step.chunks, starts)) if has_images else packed


def dummy_batch(num_decodes: int, prefill_tokens: int = 0, seq_len: int = 0) -> PackedStep:
    """Builds a warm-up step with logits for every token. It reads only block 0, and writes no cache."""
    inputs = _empty_inputs()
    for _ in range(num_decodes):
        _append_dummy_sequence(inputs, num_tokens=1, seq_len=1)
    if prefill_tokens:
        _append_dummy_sequence(inputs, prefill_tokens, max(prefill_tokens, seq_len))
    inputs.query_start_loc.append(len(inputs.token_ids))
    inputs.logits_indices.extend(range(len(inputs.token_ids)))
    inputs.block_tables.extend([0] * blocks_for(max(inputs.seq_lens)))
    return pack_inputs(inputs, num_decodes)


def with_dummy_images(step: PackedStep, token_bytes: int) -> PackedStep:
    """Makes each token of a warm-up step an image of its own."""
    tokens = numpy.zeros((step.num_tokens, len(ImageToken._fields)), numpy.int32)
    tokens[:, 0] = range(step.num_tokens)
    return replace(step, images=StepImages(tokens.tobytes(), bytes(step.num_tokens * token_bytes)))


def _pack_images(chunks: list[Chunk], starts: list[int]) -> StepImages:
    tokens = (
        image.tokens + numpy.array(ImageToken(start - chunk.start, 0, 0, 0), numpy.int32)
        for chunk, start in zip(chunks, starts, strict=True)
        for image in chunk.images
    )
    embeddings = (image.embeddings for chunk in chunks for image in chunk.images)
    return StepImages(b"".join(part.tobytes() for part in tokens), b"".join(embeddings))


def _add_block_tables(inputs: "StepInputs[array[int]]", chunks: list[Chunk]) -> None:
    tables, table_starts, previous, table_start = inputs.block_tables, [], None, 0
    for chunk in chunks:
        if chunk.sequence is not previous:  # Adjacent chunks of one sequence share a block table.
            previous, table_start = chunk.sequence, len(tables)
        table_starts.append(table_start)
        tables += chunk.sequence.block_table[len(tables) - table_start : -(-chunk.stop // BLOCK_TOKENS)]
    _extend(inputs.block_table_starts, table_starts)
    _extend(inputs.seq_lens, [chunk.stop for chunk in chunks])


def _add_decodes(inputs: "StepInputs[array[int]]", chunks: list[Chunk]) -> None:
    token_ids, slots = [], []
    for chunk in chunks:
        sequence, position = chunk.sequence, chunk.start
        if chunk.draft_tokens:
            token_ids.append(chunk.draft_tokens[-1])
        else:
            token_ids.append(sequence.tokens[position] if chunk.prev_sample_index < 0 else 0)
        slots.append(sequence.block_table[position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS)
    _extend(inputs.token_ids, token_ids)
    _extend(inputs.slot_mapping, slots)
    _extend(inputs.prev_sample_indices, [chunk.prev_sample_index for chunk in chunks])
    _extend(inputs.positions, [chunk.start for chunk in chunks])


def _add_prefill(inputs: "StepInputs[array[int]]", chunk: Chunk) -> None:
    sequence, start, stop = chunk.sequence, chunk.start, chunk.stop
    inputs.token_ids.extend(sequence.tokens[start:stop])
    inputs.prev_sample_indices.extend(array("i", [-1]) * (stop - start))
    inputs.positions.frombytes(numpy.arange(start, stop, dtype=numpy.int32).tobytes())
    inputs.slot_mapping.frombytes(_slot_mapping(sequence.block_table, start, stop))


def _extend(column: "array[int]", values: list[int]) -> None:
    """`struct` converts integers several times as fast as `array` does."""
    column.frombytes(struct.pack(f"{len(values)}i", *values))


def _add_window_tables(inputs: "StepInputs[array[int]]", chunks: list[Chunk]) -> None:
    """These follow all the full tables, which the kernels expect back to back."""
    slots, tables, previous, table_start = inputs.window_slot_mapping, inputs.block_tables, None, 0
    for chunk in chunks:
        sequence = chunk.sequence
        table, skipped = sequence.window_table, sequence.window_start * BLOCK_TOKENS
        if sequence is not previous:
            previous, table_start = sequence, len(tables) - sequence.window_start
            tables.extend(table)
        inputs.window_table_starts.append(table_start)
        start, stop = chunk.start - skipped, chunk.stop - skipped
        if stop - start == 1:
            slots.append(table[start // BLOCK_TOKENS] * BLOCK_TOKENS + start % BLOCK_TOKENS)
        else:
            slots.frombytes(_slot_mapping(table, start, stop))


def _fill(column: "array[int]", offset: int, count: int, value: int) -> None:
    """Writes into a per-token input that most steps leave empty. Skipped tokens get 0."""
    column.extend([0] * (offset - len(column)) + [value] * count)


def _slot_mapping(block_table: "array[int]", start: int, stop: int) -> bytes:
    indices, offsets = numpy.divmod(numpy.arange(start, stop, dtype=numpy.int32), BLOCK_TOKENS)
    return bytes(numpy.array(block_table, numpy.int32)[indices] * BLOCK_TOKENS + offsets)


def _empty_inputs() -> "StepInputs[array[int]]":
    return StepInputs(*(array("i") for _ in StepInputs._fields))


def _append_dummy_sequence(inputs: "StepInputs[array[int]]", num_tokens: int, seq_len: int) -> None:
    inputs.query_start_loc.append(len(inputs.token_ids))
    inputs.seq_lens.append(seq_len)
    inputs.block_table_starts.append(0)
    inputs.token_ids.extend([0] * num_tokens)
    inputs.prev_sample_indices.extend([-1] * num_tokens)
    inputs.positions.extend(range(num_tokens))
    inputs.slot_mapping.extend([NO_SLOT] * num_tokens)
