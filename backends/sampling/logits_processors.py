"""The logits processors that also apply to greedy sampling: logit bias, penalties, DRY and bans."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.kernels.batch import upload
from backends.protocol.sampling_params import MAX_DRY_MATCH, SamplingParams
from backends.sampling.metadata import SampleRow
from backends.sampling.warpers import HUGE, upload_columns


class _Penalties(NamedTuple):
    """No token is listed twice, so the order in which a device applies them does not matter."""

    tokens: NDArray[numpy.int64]
    divisors: NDArray[numpy.float32]
    deductions: NDArray[numpy.float32]


def apply_logits_processors(logits: Tensor, rows: Sequence[SampleRow], prev_samples: Tensor | None) -> None:
    """Changes the float32 `logits` in place."""
    _apply_logit_bias(logits, rows)
    _apply_penalties(logits, rows, prev_samples)
    ranged, dry = {}, {}  # These depend on the order of the tokens, so they are computed on the host.
    for index, row in enumerate(rows):
        if row.params.penalty_range and row.params.has_penalties:
            ranged[index] = _ranged_penalties(row.params, row.history, row.prompt_length)
        if row.params.dry_multiplier > 0:
            dry[index] = _dry_penalties(row.params, row.history)
    _apply_host_penalties(logits, ranged)
    _apply_host_penalties(logits, dry)
    logits.nan_to_num_(-HUGE).clamp_(-HUGE, HUGE)  # An extreme penalty must not overflow into NaN.
    _apply_bans(logits, rows)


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


def _apply_penalties(logits: Tensor, rows: Sequence[SampleRow], prev_samples: Tensor | None) -> None:
    """Applies the penalties that have no range. It counts on the device, where the newest token may be."""
    device, width = logits.device, logits.shape[1]
    prompts, outputs, settings = [], [], [(1.0, 0.0, 0.0)] * len(rows)
    for index, row in enumerate(rows):
        params = row.params
        if params.has_penalties and not params.penalty_range:
            indices = numpy.array(row.history, numpy.int64) + index * width
            prompts.append(indices[: row.prompt_length])
            outputs.append(indices[row.prompt_length :])
            settings[index] = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    if not prompts:
        return

    counts = torch.zeros_like(logits)
    output_indices = upload(numpy.concatenate(outputs), device)
    counts.view(-1).index_add_(0, output_indices, counts.new_ones(len(output_indices)))
    if prev_samples is not None and any(row.prev_sample_index >= 0 for row in rows):
        sources = upload(numpy.array([[row.prev_sample_index] for row in rows]), device)
        pending = prev_samples[sources.clamp(min=0)].clamp(min=0)
        counts.scatter_add_(1, pending, (sources >= 0).float())
    seen = counts > 0

    repetition, frequency, presence = upload_columns(settings, device).float()
    counts.mul_(frequency).add_(seen * presence)
    seen.view(-1).index_fill_(0, upload(numpy.concatenate(prompts), device), True)
    torch.where(seen, _divide_logits(logits, repetition), logits, out=logits)
    logits.sub_(counts)


def _divide_logits(logits: Tensor, divisors: Tensor) -> Tensor:
    """As in transformers' repetition penalty, a negative logit is multiplied instead."""
    return torch.where(logits > 0, logits / divisors, logits * divisors)


def _ranged_penalties(params: SamplingParams, history: "array[int]", prompt_length: int) -> _Penalties:
    """Repetition and presence depend on a token's latest occurrence, and frequency on all of them."""
    full, decay = params.penalty_range, params.repetition_decay
    latest_first = _last_tokens(history, full + decay)[::-1]
    ages = numpy.arange(len(latest_first))
    strengths = numpy.minimum(1 - (ages - full) / max(decay, 1), 1)
    output_strengths = strengths * (ages < len(history) - prompt_length)

    tokens, min_ages, groups = numpy.unique(latest_first, return_index=True, return_inverse=True)
    divisors = (1 + (params.repetition_penalty - 1) * strengths[min_ages]).astype(numpy.float32)
    counts = numpy.bincount(groups, output_strengths).astype(numpy.float32)
    presences = output_strengths[min_ages].astype(numpy.float32)
    deductions = counts * params.frequency_penalty + presences * params.presence_penalty
    return _Penalties(tokens.astype(numpy.int64), divisors, deductions.astype(numpy.float32))


def _dry_penalties(params: SamplingParams, history: "array[int]") -> _Penalties:
    """DRY penalizes each token that would extend a repeat, exponentially in the repeat's length."""
    context = _last_tokens(history, params.dry_range or len(history))
    # For each position, this counts how many of the tokens before it match the end of the context.
    lengths = numpy.zeros(len(context), numpy.uint8)
    matching = numpy.ones(len(context), numpy.bool_)
    for length in range(1, min(MAX_DRY_MATCH + 1, len(context))):
        token = int(context[-length])
        if token in params.dry_breakers or not matching.any():
            break
        matching[length - 1] = False
        matching[length:] &= context[:-length] == token
        lengths += matching

    repeats = lengths >= params.dry_allowed_length
    continuations = context[repeats]
    longest = numpy.zeros(continuations.max(initial=0) + 1, numpy.uint8)
    numpy.maximum.at(longest, continuations, lengths[repeats])
    longest[[token for token in params.dry_breakers if token < len(longest)]] = 0
    tokens = numpy.flatnonzero(longest > 0)
    excess = longest[tokens].astype(numpy.float64) - params.dry_allowed_length
    with numpy.errstate(over="ignore"):
        deductions = numpy.minimum(params.dry_multiplier * params.dry_base**excess, HUGE)
    return _Penalties(tokens, numpy.ones(len(tokens), numpy.float32), deductions.astype(numpy.float32))


def _last_tokens(history: "array[int]", count: int) -> NDArray[numpy.int32]:
    # The slice is a copy. An array cannot grow while numpy holds a view of it.
    return numpy.asarray(history[max(len(history) - count, 0) :], numpy.int32)


def _apply_host_penalties(logits: Tensor, by_row: dict[int, _Penalties]) -> None:
    if not any(len(penalties.tokens) for penalties in by_row.values()):
        return
    flat, width = logits.view(-1), logits.shape[1]
    indices = upload(numpy.concatenate([p.tokens + row * width for row, p in by_row.items()]), flat.device)
    amounts = numpy.concatenate([(p.divisors, p.deductions) for p in by_row.values()], axis=1)
    divisors, deductions = upload(amounts, flat.device)
    flat.index_copy_(0, indices, _divide_logits(flat.index_select(0, indices), divisors).sub_(deductions))


def _apply_bans(logits: Tensor, rows: Sequence[SampleRow]) -> None:
    width = logits.shape[1]
    indices: list[int] = []
    masks = {}
    for index, row in enumerate(rows):
        bans = (row.banned, row.params.banned_tokens)
        if row.mask is not None or row.params.allowed_tokens or sum(map(len, bans)) >= width:
            masks[index] = ~_allowed_mask(row, width)
        else:
            indices += [index * width + token for tokens in bans for token in tokens]
    if indices:
        logits.view(-1).index_fill_(0, upload(numpy.array(indices), logits.device), -torch.inf)
    if masks:
        banned = numpy.zeros(logits.shape, numpy.bool_)
        for index, mask in masks.items():
            banned[index] = mask
        logits.masked_fill_(upload(banned, logits.device), -torch.inf)


def _allowed_mask(row: SampleRow, width: int) -> NDArray[numpy.bool_]:
    """Narrows the constraint's mask by each token list in turn, skipping a list that would leave nothing."""
    params, mask = row.params, numpy.full(width, row.mask is None)
    if row.mask is not None:
        mask[: len(row.mask)] = row.mask[:width]
    for tokens, allows in ((params.allowed_tokens, True), (row.banned, False), (params.banned_tokens, False)):
        if tokens:
            passing = numpy.full(width, not allows)
            passing[numpy.fromiter(tokens, numpy.int64)] = allows
            if (narrowed := mask & passing).any():
                mask = narrowed
    return mask
