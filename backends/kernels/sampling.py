"""The sampler's kernels: their interface, and the reference in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from backends.kernels.batch import upload
from backends.protocol.sampling_params import MAX_DRY_MATCH
from loaders.planner.memory import SAMPLER_CHUNK_ELEMENTS
from loaders.planner.plan import BLOCK_TOKENS, blocks_for

HUGE = 1e30  # Logits and settings stay within this, so that no arithmetic on them gives NaN.
NO_MASK = -1
COUNT_SCALE = 2.0**32  # Counts are summed in fixed point, which is exact in any order.
_WEIGHT_SCALE = 2.0**40  # the sum over 2**23 tokens still fits in int64


class PagedTokens(NamedTuple):
    """The token ids of every sequence, addressed like its keys and values."""

    ids: Tensor  # int32 [slots]
    block_tables: Tensor  # int32


class Context(NamedTuple):
    """The positions of a sequence that penalize one row of logits."""

    row: int
    table_start: int  # in `PagedTokens.block_tables`
    start: int
    stop: int


class Penalties(NamedTuple):
    """A token's age is the number of tokens after it. Past `max_age`, it fades out over `decay` tokens.

    Repetition and presence depend on a token's latest occurrence, and frequency on all of them.
    """

    context: Context
    prompt_length: int  # Frequency and presence ignore the positions before this.
    max_age: int
    decay: int  # at least 1
    repetition: float
    frequency: float
    presence: float


class Dry(NamedTuple):
    """DRY penalizes each token that would extend a repeat, exponentially in the repeat's length."""

    context: Context
    multiplier: float
    base: float
    allowed_length: int
    breakers: tuple[int, ...]  # end a repeat, and are never penalized


class SamplingKernels(Protocol):
    """None of these waits for the device. Minus infinity marks a masked token, and no penalty changes it."""

    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> Tensor:
        """Returns float32 copies of some rows, within `HUGE` but for the masked tokens.

        A row of `rows` holds an index into `logits`, and one into `masks` or NO_MASK, in int32. `masks` is
        int32 too, and allows token i if bit i % 32 of its word i // 32 is set.
        """

    def apply_penalties(self, logits: Tensor, tokens: PagedTokens, rows: Sequence[Penalties]) -> None:
        """Changes float32 logits in place. As in transformers, repetition multiplies a negative logit."""

    def apply_dry(self, logits: Tensor, tokens: PagedTokens, rows: Sequence[Dry]) -> None:
        """Changes float32 logits in place."""

    def sample(self, logits: Tensor, greedy_ids: Tensor, sampling_params: Tensor) -> Tensor:
        """Samples a token for each row, by inverse transform in vocabulary order.

        A row of `sampling_params` holds temperature (0 is greedy), top-k, top-p, min-p and a uniform number
        below 1, in float32. Tokens that tie with the last one to pass a filter pass too.
        """


class ReferenceSampling:
    def mask_logits(self, logits: Tensor, rows: Tensor, masks: Tensor) -> Tensor:
        sources, mask_indices = rows.T
        copies = logits.index_select(0, sources).float().nan_to_num_(-HUGE).clamp_(-HUGE, HUGE)
        if len(masks):
            bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
            mask_bytes = masks.view(torch.uint8).index_select(0, mask_indices.clamp(min=0))
            masked = (mask_bytes[:, :, None] & bits).eq(0).flatten(1)
            masked &= (mask_indices != NO_MASK)[:, None]
            copies.masked_fill_(masked[:, : logits.shape[1]], -torch.inf)
        return copies

    def apply_penalties(self, logits: Tensor, tokens: PagedTokens, rows: Sequence[Penalties]) -> None:
        for context, prompt_length, max_age, decay, repetition, frequency, presence in rows:
            row, ids = logits[context.row], _gather_ids(tokens, context)
            ages = torch.arange(len(ids) - 1, -1, -1, device=row.device)
            strengths = (1 - (ages - max_age) / decay).clamp_(max=1)
            output_strengths = strengths * (ages < context.stop - prompt_length)
            counts = _reduce_by_id(row, ids, (output_strengths * COUNT_SCALE).long(), "sum") / COUNT_SCALE
            presences = _reduce_by_id(row, ids, output_strengths, "amax")
            strengths = _reduce_by_id(row, ids, strengths, "amax")
            divisors, old = repetition * strengths + (1 - strengths), row[ids]
            divided = torch.where(old > 0, old / divisors, old * divisors)
            row[ids] = _unless_masked(old, divided - (counts * frequency + presences * presence))

    def apply_dry(self, logits: Tensor, tokens: PagedTokens, rows: Sequence[Dry]) -> None:
        for context, multiplier, base, allowed_length, breakers in rows:
            row, ids = logits[context.row], _gather_ids(tokens, context)
            is_breaker = torch.zeros_like(row, dtype=torch.bool)
            is_breaker.index_fill_(0, upload(numpy.array(breakers, numpy.int64), row.device), True)
            # For each position, this counts how many of the tokens before it match the end of the context.
            suffix = ids[-MAX_DRY_MATCH:].masked_fill(is_breaker[ids[-MAX_DRY_MATCH:]], -2).int()
            before = pad(ids[:-1].int(), (len(suffix), 0), value=-1).unfold(0, len(suffix), 1)
            matches = (before == suffix).flip(1).cumprod(1, dtype=torch.uint8).sum(1, dtype=torch.uint8)
            excess = _reduce_by_id(row, ids, matches, "amax").double() - allowed_length
            deductions = (multiplier * base**excess).clamp_(max=HUGE).float()
            old = row[ids]
            row[ids] = _unless_masked(old, old - deductions.masked_fill_(is_breaker[ids] | (excess < 0), 0))

    def sample(self, logits: Tensor, greedy_ids: Tensor, sampling_params: Tensor) -> Tensor:
        chunk_size = max(1, SAMPLER_CHUNK_ELEMENTS // logits.shape[1])
        chunks = zip(
            *(torch.split(part, chunk_size) for part in (logits, greedy_ids, sampling_params)), strict=True
        )
        return torch.cat([_sample_by_sorting(*chunk) for chunk in chunks])


def _gather_ids(tokens: PagedTokens, context: Context) -> Tensor:
    first_block, skipped = divmod(context.start, BLOCK_TOKENS)
    blocks = tokens.block_tables[context.table_start :][first_block : blocks_for(context.stop)]
    ids = tokens.ids.view(-1, BLOCK_TOKENS).index_select(0, blocks).flatten()
    return ids[skipped : skipped + context.stop - context.start].long().clamp_(min=0)


def _reduce_by_id(row: Tensor, ids: Tensor, values: Tensor, reduction: str) -> Tensor:
    """Returns for each position the reduction over all the positions that have the same token."""
    return values.new_zeros(len(row)).scatter_reduce_(0, ids, values, reduction)[ids]


def _unless_masked(old: Tensor, new: Tensor) -> Tensor:
    return torch.where(old > -torch.inf, new.clamp_(-HUGE, HUGE), old)


def _sample_by_sorting(logits: Tensor, greedy_ids: Tensor, sampling_params: Tensor) -> Tensor:
    """Integer sums are exact, so a seed gives the same token in any batch, and never a filtered one."""
    temperature, top_k, top_p, min_p, uniform = sampling_params.T[:, :, None]
    # Weights are relative to the likeliest token, whose weight is exactly 1.
    weights = logits.to(torch.float32, copy=True)
    weights.sub_(weights.gather(1, greedy_ids[:, None])).div_(temperature.clamp(min=1e-30)).exp_()
    threshold = min_p
    if ((top_k < logits.shape[1]) | (top_p < 1)).any():
        threshold = torch.maximum(threshold, _top_k_top_p_threshold(weights, top_k.long(), top_p.double()))
    sums = _integer_sums(weights.masked_fill_(weights < threshold, 0))
    totals = sums[:, -1:]
    targets = torch.minimum((uniform.double() * totals).long(), totals - 1)
    sampled = torch.searchsorted(sums, targets, right=True)
    return torch.where(temperature > 0, sampled, greedy_ids[:, None])[:, 0]


def _top_k_top_p_threshold(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Returns the smallest weight that passes top-k and then top-p."""
    ranked = weights.sort(dim=1, descending=True).values
    kth_weight = ranked.gather(1, top_k - 1)
    sums = _integer_sums(ranked.masked_fill_(ranked < kth_weight, 0))
    last_rank = torch.searchsorted(sums, (top_p * sums[:, -1:]).ceil().long())
    return torch.where(top_p < 1, ranked.gather(1, torch.minimum(last_rank, top_k - 1)), kth_weight)


def _integer_sums(weights: Tensor) -> Tensor:
    return (weights * _WEIGHT_SCALE).long().cumsum_(dim=1)
