"""Inputs for the attention kernels: sequences scattered over a cache that is otherwise NaN."""

import random
from array import array

import torch

from backends.kernels.batch import Batch
from backends.kernels.interface import KVCache
from backends.kernels.reference import quantize_kv
from backends.protocol.packed_step import StepInputs, pack_inputs
from loaders.planner.plan import BLOCK_TOKENS, blocks_for

_POISONED_ENTRIES = 7  # as far back as the largest tile could reach


def attention_case(
    sequences, heads, kv_heads, head_dim, dtype, device, cache_format="FP16", window=0, first_position=0
):
    """`sequences` has (query length, sequence length) for each sequence, with the decodes first.

    With a window, the batch is that of the sliding-window pool. A table then begins at the first query's
    window, and the entries before it point to a block of NaN. Slots before `first_position` hold NaN too.
    """
    num_blocks = sum(blocks_for(seq_len) for _, seq_len in sequences) + 3
    free_blocks = random.Random(0).sample(range(num_blocks), num_blocks)
    poisoned_block = free_blocks.pop()
    cache = torch.full((2, num_blocks, kv_heads, BLOCK_TOKENS, head_dim), torch.nan, dtype=dtype)
    inputs = StepInputs(*(array("i") for _ in StepInputs._fields))
    table_starts = inputs.window_table_starts if window else inputs.block_table_starts
    for query_len, seq_len in sequences:
        skipped = max(0, seq_len - query_len + 1 - window) // BLOCK_TOKENS if window else 0
        blocks = [free_blocks.pop() for _ in range(skipped, blocks_for(seq_len))]
        for index, block in enumerate(blocks, skipped):
            start = index * BLOCK_TOKENS
            cache[:, block, :, max(0, first_position - start) : seq_len - start].normal_()
        inputs.query_start_loc.append(len(inputs.token_ids))
        inputs.seq_lens.append(seq_len)
        if window:
            inputs.block_tables.extend([poisoned_block] * _POISONED_ENTRIES)
        table_starts.append(len(inputs.block_tables) - skipped)
        inputs.block_tables.extend(blocks)
        inputs.token_ids.extend([0] * query_len)
        inputs.prev_sample_indices.extend([-1] * query_len)
    inputs.query_start_loc.append(len(inputs.token_ids))
    step = pack_inputs(inputs, num_decodes=sum(query_len == 1 for query_len, _ in sequences))
    batch = Batch.view(step, torch.frombuffer(bytearray(step.data), dtype=torch.int32).to(device))
    batch = batch.windowed if window else batch
    queries = (2 * torch.randn(step.num_tokens, 2 * heads + 1, head_dim)).to(device, dtype)[:, :heads]
    if cache_format == "FP16":
        return queries, KVCache(cache_format, *cache.to(device)), batch
    codes, scales = quantize_kv(cache.to(device, torch.float32), cache_format)
    return queries, KVCache(cache_format, *codes, *scales), batch
