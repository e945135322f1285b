"""Inputs for the attention kernels: sequences scattered over a cache that is otherwise NaN."""

import random
from array import array
from typing import NamedTuple

import torch

from backends.engine.decode_groups import MIN_SHARED_BLOCKS, group_decodes
from backends.kernels.batch import Batch
from backends.kernels.interface import KVCache
from backends.kernels.reference import quantize_kv
from backends.protocol.packed_step import StepInputs, pack_inputs
from backends.protocol.requests import Request
from backends.scheduler.sequence import Chunk, Sequence
from loaders.planner.plan import BLOCK_TOKENS, blocks_for

_POISONED_ENTRIES = 7  # as far back as the largest tile could reach


class Context(NamedTuple):
    query_len: int
    seq_len: int
    drafts: int = 0  # further decodes of the same sequence
    prefix: str = ""  # Each letter stands for the shortest prefix that is shared, and one block more.


def attention_case(
    sequences, heads, kv_heads, head_dim, dtype, device, cache_format="FP16", window=0, first_position=0
):
    """`sequences` has the fields of a `Context` for each sequence, with the decodes first.

    With a window, the batch is that of the sliding-window pool. A table then begins at the first query's
    window, and the entries before it point to a block of NaN. Slots before `first_position` hold NaN too.
    """
    sequences, decodes, cached = [Context(*fields) for fields in sequences], [], {}
    num_blocks = sum(blocks_for(each.seq_len + each.drafts) for each in sequences) + 3
    free_blocks = random.Random(0).sample(range(num_blocks), num_blocks)
    poisoned_block = free_blocks.pop()
    cache = torch.full((2, num_blocks, kv_heads, BLOCK_TOKENS, head_dim), torch.nan, dtype=dtype)
    inputs = StepInputs(*(array("i") for _ in StepInputs._fields))
    table_starts = inputs.window_table_starts if window else inputs.block_table_starts
    for query_len, seq_len, drafts, prefix in sequences:
        skipped = max(0, seq_len - query_len + 1 - window) // BLOCK_TOKENS if window else 0
        sequence = Sequence(0, Request([0], 1))
        sequence.block_table.extend(free_blocks.pop() for _ in range(blocks_for(seq_len + drafts)))
        blocks = sequence.block_table[skipped:]
        for index in range(len(prefix) * (MIN_SHARED_BLOCKS + 1)):
            key = prefix[: index // (MIN_SHARED_BLOCKS + 1) + 1], index
            sequence.block_table[index] = cached.setdefault(key, sequence.block_table[index])
        if window:
            inputs.block_tables.extend([poisoned_block] * _POISONED_ENTRIES)
        else:
            blocks = sequence.block_table
        for index, block in enumerate(blocks, skipped):
            start = index * BLOCK_TOKENS
            cache[:, block, :, max(0, first_position - start) : seq_len + drafts - start].normal_()
        for stop in range(seq_len, seq_len + drafts + 1):
            inputs.query_start_loc.append(len(inputs.token_ids))
            inputs.seq_lens.append(stop)
            table_starts.append(len(inputs.block_tables) - skipped)
            inputs.token_ids.extend([0] * query_len)
            inputs.prev_sample_indices.extend([-1] * query_len)
            if query_len == 1:
                decodes.append(Chunk(sequence, stop - 1, stop, samples=True))
        inputs.block_tables.extend(blocks)
    inputs.query_start_loc.append(len(inputs.token_ids))
    inputs.decode_groups.fromlist(group_decodes(decodes))
    step = pack_inputs(inputs, len(decodes))
    batch = Batch.view(step, torch.frombuffer(bytearray(step.data), dtype=torch.int32).to(device))
    batch = batch.windowed if window else batch
    queries = (2 * torch.randn(step.num_tokens, 2 * heads + 1, head_dim)).to(device, dtype)[:, :heads]
    if cache_format == "FP16":
        return queries, KVCache(cache_format, *cache.to(device)), batch
    codes, scales = quantize_kv(cache.to(device, torch.float32), cache_format)
    return queries, KVCache(cache_format, *codes, *scales), batch
