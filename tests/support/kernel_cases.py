"""Inputs for the attention kernels: sequences scattered over a cache that is otherwise NaN."""

import random
from array import array

import torch

from backends.kernels.batch import Batch
from backends.kernels.interface import KVCache
from backends.kernels.reference import quantize_kv
from backends.protocol.packed_step import StepInputs, pack_inputs
from loaders.planner.plan import BLOCK_TOKENS, blocks_for


def attention_case(sequences, heads, kv_heads, head_dim, dtype, device, cache_format="FP16"):
    """`sequences` has (query length, sequence length) for each sequence, with the decodes first."""
    num_blocks = sum(blocks_for(seq_len) for _, seq_len in sequences) + 3
    free_blocks = random.Random(0).sample(range(num_blocks), num_blocks)
    cache = torch.full((2, num_blocks, kv_heads, BLOCK_TOKENS, head_dim), torch.nan, dtype=dtype)
    inputs = StepInputs(*(array("i") for _ in StepInputs._fields))
    for query_len, seq_len in sequences:
        blocks = [free_blocks.pop() for _ in range(blocks_for(seq_len))]
        for index, block in enumerate(blocks):
            cache[:, block, :, : seq_len - index * BLOCK_TOKENS].normal_()
        inputs.query_start_loc.append(len(inputs.token_ids))
        inputs.seq_lens.append(seq_len)
        inputs.block_table_starts.append(len(inputs.block_tables))
        inputs.block_tables.extend(blocks)
        inputs.token_ids.extend([0] * query_len)
        inputs.prev_sample_indices.extend([-1] * query_len)
    inputs.query_start_loc.append(len(inputs.token_ids))
    step = pack_inputs(inputs, num_decodes=sum(query_len == 1 for query_len, _ in sequences))
    batch = Batch.view(step, torch.frombuffer(bytearray(step.data), dtype=torch.int32).to(device))
    queries = (2 * torch.randn(step.num_tokens, heads + 2 * kv_heads, head_dim)).to(device, dtype)[:, :heads]
    if cache_format == "FP16":
        return queries, KVCache(cache_format, *cache.to(device)), batch
    codes, scales = quantize_kv(cache.to(device, torch.float32), cache_format)
    return queries, KVCache(cache_format, *codes, *scales), batch
