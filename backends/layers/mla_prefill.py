"""Lays out the prefills of a step so that ordinary paged attention can run on MLA's expanded keys and values.

They are expanded into a temporary cache with one KV head, in which each head of each sequence is a sequence
of its own. So any number of heads takes the same kernel, and a long context can go a few heads at a time.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from backends.kernels.batch import Batch, upload
from backends.protocol.packed_step import StepInputs, pack_inputs
from loaders.planner import mla_memory
from loaders.planner.plan import BLOCK_TOKENS, blocks_for


class PrefillRun(NamedTuple):
    """Adjacent prefills whose latents are gathered together."""

    tokens: slice  # of the step
    blocks: Tensor  # of all their contexts
    first_tokens: Tensor  # for each block, the index in the step of its sequence's first token
    passes: list[tuple[slice, Batch]]  # some heads, and the batch that attends to them


@dataclass(frozen=True)
class ExpandedPrefill:
    """All layers share one result, through `Batch.derive`."""

    num_heads: int
    head_bytes: int  # of one token's expanded key and value

    def __call__(self, batch: Batch) -> list[PrefillRun]:
        blocks = list(map(blocks_for, batch.host.seq_lens.tolist()))
        return [self._run(batch, seqs, blocks[seqs]) for seqs in self._runs(batch.step.num_decodes, blocks)]

    @property
    def _max_blocks(self) -> int:
        return mla_memory.EXPANDED_BYTES // (BLOCK_TOKENS * self.head_bytes)

    def _runs(self, first: int, blocks: list[int]) -> Iterator[slice]:
        """A run has as many sequences as fit with all their heads, and at least one."""
        total = 0
        for seq in range(first, len(blocks)):
            if total and (total + blocks[seq]) * self.num_heads > self._max_blocks:
                yield slice(first, seq)
                first, total = seq, 0
            total += blocks[seq]
        yield slice(first, len(blocks))

    def _run(self, batch: Batch, seqs: slice, blocks: list[int]) -> PrefillRun:
        host, device = batch.host, batch.device.seq_lens.device
        starts = host.query_start_loc[seqs.start : seqs.stop + 1].tolist()
        tables = zip(host.block_table_starts[seqs].tolist(), blocks, strict=True)
        block_ids = numpy.concatenate([host.block_tables[start : start + count] for start, count in tables])
        fitting = max(1, self._max_blocks // sum(blocks))
        # Powers of two divide a chunk's tiles among the SMs better than other counts.
        size = self.num_heads if fitting >= self.num_heads else 1 << (fitting.bit_length() - 1)
        query_lens = [stop - start for start, stop in pairwise(starts)]
        seq_lens = host.seq_lens[seqs].tolist()
        heads = [slice(first, min(first + size, self.num_heads)) for first in range(0, self.num_heads, size)]
        counts = [each.stop - each.start for each in heads]
        batches = {
            count: _contiguous_batch(query_lens * count, seq_lens * count, device) for count in {*counts}
        }
        return PrefillRun(
            slice(starts[0], starts[-1]),
            upload(block_ids, device),
            upload(numpy.repeat(starts[:-1], blocks), device),
            [(each, batches[count]) for each, count in zip(heads, counts, strict=True)],
        )


def _contiguous_batch(query_lens: list[int], seq_lens: list[int], device: torch.device) -> Batch:
    """Returns a batch of prefills whose blocks follow one another from block 0."""
    inputs = StepInputs(*(array("i") for _ in StepInputs._fields))
    *table_starts, num_blocks = accumulate(map(blocks_for, seq_lens), initial=0)
    inputs.token_ids.extend(array("i", [0]) * sum(query_lens))
    inputs.prev_sample_indices.append(-1)
    inputs.query_start_loc.extend(accumulate(query_lens, initial=0))
    inputs.seq_lens.extend(seq_lens)
    inputs.block_table_starts.extend(table_starts)
    inputs.block_tables.frombytes(numpy.arange(num_blocks, dtype=numpy.int32).tobytes())
    step = pack_inputs(inputs, num_decodes=0)
    return Batch.view(step, upload(numpy.frombuffer(step.data, numpy.int32), device))
