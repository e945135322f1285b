"""Calls the sampler on rows that carry their own tokens, without an engine."""

import random
from dataclasses import dataclass

import torch

from backends.kernels.sampling import PagedTokens, ReferenceSampling
from backends.protocol.sampling_params import SamplingParams
from backends.sampling import sampler
from backends.sampling.metadata import SampleRow
from loaders.planner.plan import BLOCK_TOKENS, blocks_for


@dataclass(slots=True)
class Row(SampleRow):
    history: tuple[int, ...] = ()


def make_row(seed=0, history=(0, 3, 5), prompt_length=1, mask=None, **sampling):
    params = SamplingParams(seed=seed, **sampling)
    return Row(params, len(history), prompt_length, mask=mask, history=tuple(history))


def page_tokens(rows, device):
    """Scatters the rows' histories over blocks in a random order, and sets where their tables start."""
    histories = dict.fromkeys(row.history for row in rows)
    num_blocks = sum(blocks_for(len(history)) for history in histories)
    tables, padded = random.Random(0).sample(range(num_blocks), num_blocks), []
    for history in histories:
        histories[history] = len(padded) // BLOCK_TOKENS
        padded += [*history, *[1] * (-len(history) % BLOCK_TOKENS)]
    for row in rows:
        row.table_start = histories[row.history]
    ids = torch.empty(num_blocks, BLOCK_TOKENS, dtype=torch.int32)
    ids[tables] = torch.tensor(padded, dtype=torch.int32).view(-1, BLOCK_TOKENS)
    return PagedTokens(ids.flatten().to(device), torch.tensor(tables, dtype=torch.int32, device=device))


def kernels_for(logits):
    if logits.is_cuda and torch.cuda.get_device_capability() >= (8, 0):
        from backends.kernels.triton.sampling_launch import TritonSampling

        return TritonSampling()
    return ReferenceSampling()


def sample_tokens(logits, rows, kernels=None):
    return sampler.sample_tokens(
        logits, rows, page_tokens(rows, logits.device), kernels or kernels_for(logits)
    )
