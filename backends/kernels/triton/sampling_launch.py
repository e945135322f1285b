"""Launches the Triton kernels behind `SamplingKernels`."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy
import torch
from torch import Tensor

from backends.kernels.batch import upload
from backends.kernels.sampling import Dry, PagedTokens, Penalties
from backends.kernels.triton import logits_processors, sampling
from backends.kernels.triton.hardware import next_power_of_two
from loaders.planner.memory import SAMPLER_CHUNK_ELEMENTS

_MASK_BLOCK = 4096
_CONTEXT_BLOCK, _CONTEXT_WARPS = 1024, 16

Row = TypeVar("Row")


class TritonSampling:
    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> Tensor:
        vocab_size = logits.shape[1]
        copies = logits.new_empty(len(rows), vocab_size, dtype=torch.float32)
        logits_processors.mask_logits[(math.ceil(vocab_size / _MASK_BLOCK), len(rows))](
            logits, rows, masks, copies, vocab_size, _MASK_BLOCK, num_warps=8
        )
        return copies

    def apply_penalties(self, logits: Tensor, tokens: PagedTokens, rows: Sequence[Penalties]) -> None:
        vocab_size = logits.shape[1]
        for chunk in _chunks(rows, vocab_size):
            settings = numpy.array([row.context + row[1:] for row in chunk], numpy.float64)
            logits_processors.apply_penalties[(len(chunk),)](
                logits, *tokens, upload(settings, logits.device),
                logits.new_empty(len(chunk), vocab_size, dtype=torch.int32),
                logits.new_empty(len(chunk), vocab_size, dtype=torch.int64),
                vocab_size, _CONTEXT_BLOCK, num_warps=_CONTEXT_WARPS,
            )  # fmt: skip

    def apply_dry(self, logits: Tensor, tokens: PagedTokens, rows: Sequence[Dry]) -> None:
        vocab_size = logits.shape[1]
        for chunk in _chunks(rows, vocab_size):
            settings, breakers = [], list[int]()
            for row in chunk:
                settings.append((*row.context, *row[1:-1], len(breakers), len(breakers) + len(row.breakers)))
                breakers += row.breakers
            logits_processors.apply_dry[(len(chunk),)](
                logits, *tokens, upload(numpy.array(settings, numpy.float64), logits.device),
                upload(numpy.array(breakers, numpy.int32), logits.device),
                logits.new_empty(len(chunk), vocab_size, dtype=torch.int32),
                vocab_size, _CONTEXT_BLOCK, num_warps=_CONTEXT_WARPS,
            )  # fmt: skip

    def sample(self, logits: Tensor, greedy_ids: Tensor, sampling_params: Tensor) -> Tensor:
        (rows, vocab_size), tokens = logits.shape, torch.empty_like(greedy_ids)
        block = min(8192, next_power_of_two(vocab_size))
        blocks = next_power_of_two(math.ceil(vocab_size / block))
        sampling.sample[(rows,)](
            logits, greedy_ids, sampling_params, tokens, vocab_size, block, blocks,
            num_warps=max(1, block // 256),
        )  # fmt: skip
        return tokens


def _chunks(rows: Sequence[Row], vocab_size: int) -> Iterator[Sequence[Row]]:
    """Bounds the scratch of a launch, which has a cell for each of its logits."""
    size = max(1, SAMPLER_CHUNK_ELEMENTS // vocab_size)
    return (rows[start : start + size] for start in range(0, len(rows), size))
