"""Inputs for the attention kernels: sequences scattered over a cache that is otherwise NaN."""

import random
from array import array

import torch

from backends.kernels.batch import Batch
from backends.kernels.interface import KVCache
from backends.kernels.reference import encode
from backends.protocol.packed_step import StepInputs, pack_inputs
from loaders.planner.plan import BLOCK_TOKENS, blocks_for


def attention_case(sequences, heads, kv_heads, head_dim, dtype, device, cache_format="FP16"):
    """`sequences` has (new rows, context length) for each, those of one row first."""
    page_count = sum(blocks_for(length) for _, length in sequences) + 3
    free_pages = random.Random(0).sample(range(page_count), page_count)
    cache = torch.full((2, page_count, kv_heads, BLOCK_TOKENS, head_dim), torch.nan, dtype=dtype)
    sections = StepInputs(*(array("i") for _ in StepInputs._fields))
    for rows, length in sequences:
        pages = [free_pages.pop() for _ in range(blocks_for(length))]
        for number, page in enumerate(pages):
            cache[:, page, :, : length - number * BLOCK_TOKENS].normal_()
        sections.query_start_loc.append(len(sections.token_ids))
        sections.seq_lens.append(length)
        sections.block_table_starts.append(len(sections.block_tables))
        sections.block_tables.extend(pages)
        sections.token_ids.extend([0] * rows)
        sections.prev_sample_indices.extend([-1] * rows)
    sections.query_start_loc.append(len(sections.token_ids))
    step = pack_inputs(sections, decode_rows=sum(rows == 1 for rows, _ in sequences))
    batch = Batch.view(step, torch.frombuffer(bytearray(step.data), dtype=torch.int32).to(device))
    queries = (2 * torch.randn(step.num_tokens, heads + 2 * kv_heads, head_dim)).to(device, dtype)[:, :heads]
    if cache_format == "FP16":
        return queries, KVCache(cache_format, *cache.to(device)), batch
    codes, scales = encode(cache.to(device, torch.float32), cache_format)
    return queries, KVCache(cache_format, *codes, *scales), batch
