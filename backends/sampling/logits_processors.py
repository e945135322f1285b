"""The logits processors that also apply to greedy sampling: token masks, logit bias, penalties and DRY.

The host only passes on each row's settings. The kernels read the earlier tokens on the device.
"""

from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from backends.kernels.batch import upload
from backends.kernels.sampling import HUGE, NO_MASK, Context, Dry, PagedTokens, Penalties, SamplingKernels
from backends.sampling.metadata import SampleRow
from backends.structured_output.token_mask import TokenMask, mask_bytes


def apply_logits_processors(
    raw_logits: Tensor, by_index: dict[int, SampleRow], tokens: PagedTokens, kernels: SamplingKernels
) -> Tensor:
    """Returns processed float32 copies of the given rows."""
    sources, masks, penalties, dry = [], list[TokenMask](), [], []
    for index, (source, row) in enumerate(by_index.items()):
        sources.append((source, len(masks) if row.mask else NO_MASK))
        if row.mask:
            masks.append(row.mask)
        if row.params.has_penalties:
            penalties.append(_penalties(index, row))
        if row.params.dry_multiplier > 0:
            dry.append(_dry(index, row))
    rows = upload(numpy.array(sources, numpy.int32), raw_logits.device)
    logits = kernels.mask_logits(raw_logits, rows, _upload_masks(masks, raw_logits))
    _apply_logit_bias(logits, list(by_index.values()))
    kernels.apply_penalties(logits, tokens, penalties)
    kernels.apply_dry(logits, tokens, dry)
    return logits


def _upload_masks(masks: Sequence[TokenMask], logits: Tensor) -> Tensor:
    """Copies each mask straight into pinned memory, since a batch of them is large."""
    size = mask_bytes(logits.shape[1])
    packed = torch.empty(len(masks), size // 4, dtype=torch.int32, pin_memory=logits.is_cuda)
    target = packed.numpy().view(numpy.uint8).ravel().data
    for index, mask in enumerate(masks):
        target[index * size : (index + 1) * size] = mask.bits
    return packed.to(logits.device, non_blocking=True)


def _apply_logit_bias(logits: Tensor, rows: Sequence[SampleRow]) -> None:
    biases = {
        index * logits.shape[1] + token: bias
        for index, row in enumerate(rows)
        for token, bias in row.params.logit_bias.items()
    }
    if biases:
        indices = upload(numpy.fromiter(biases, numpy.int64), logits.device)
        amounts = upload(numpy.fromiter(biases.values(), numpy.float32), logits.device)
        logits.view(-1).index_add_(0, indices, amounts)


def _penalties(index: int, row: SampleRow) -> Penalties:
    params = row.params
    max_age = params.penalty_range or row.position
    return Penalties(
        _latest(index, row, max_age + params.repetition_decay),
        row.prompt_length,
        min(max_age, row.position),
        max(params.repetition_decay, 1),
        min(params.repetition_penalty, HUGE),
        params.frequency_penalty,
        params.presence_penalty,
    )


def _dry(index: int, row: SampleRow) -> Dry:
    params = row.params
    context = _latest(index, row, params.dry_range or row.position)
    return Dry(
        context, params.dry_multiplier, params.dry_base, params.dry_allowed_length, params.dry_breakers
    )


def _latest(index: int, row: SampleRow, num_tokens: int) -> Context:
    return Context(index, row.table_start, max(0, row.position - num_tokens), row.position)
