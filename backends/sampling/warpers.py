"""The logits warpers that the sampling kernel lacks: smoothing, top-a, tail-free, typical, XTC and others.

A warper maps scores to scores: logits minus their row's maximum, with minus infinity for dropped tokens.
It keeps at least one token per row, and all tokens that tie at its cutoff, as the kernel does. Sums use
fixed point, which is exact in any order, so a row's result does not depend on its batch.
"""

from collections.abc import Callable, Sequence

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from backends.kernels.batch import upload
from backends.kernels.sampling import HUGE
from backends.protocol.sampling_params import SamplingParams
from loaders.planner.memory import SAMPLER_CHUNK_ELEMENTS

# A warper needs about 40 bytes per score, and more to sort on a GPU. A pass of this size leaves it 80.
_PASS_ELEMENTS = SAMPLER_CHUNK_ELEMENTS // 4
_WEIGHT_SCALE = 2.0**40  # A sum over 2**23 tokens still fits int64.
_TINY = 1e-30

Warper = Callable[[Tensor, Sequence[SamplingParams]], Tensor]


def apply_warpers(logits: Tensor, params: dict[int, SamplingParams], xtc_rows: Sequence[int]) -> None:
    """Warps the given rows in place. They must then be sampled at temperature 1, with no filter."""
    warpers: tuple[tuple[Warper, Callable[[SamplingParams], bool]], ...] = (
        (_smoothing_and_temperature, lambda p: True),
        (_top_k_and_p, lambda p: p.top_k > 0 or p.top_p < 1),
        (_top_a_and_min_p, lambda p: p.top_a > 0 or p.min_p > 0),
        (_tail_free, lambda p: p.tfs < 1),
        (_typical, lambda p: p.typical < 1),
        (_temperature_last, lambda p: p.temperature_last and not p.has_dynamic_temperature),
        (_dynamic_temperature, lambda p: p.has_dynamic_temperature),
    )
    for warper, is_on in warpers:
        _apply(warper, logits, {row: p for row, p in params.items() if is_on(p)})
    _apply(_xtc, logits, {row: params[row] for row in xtc_rows})


def _upload_columns(rows: Sequence[tuple[float, ...]], device: torch.device) -> Tensor:
    """Uploads per-row settings in one copy, which unpacks into a float64 [rows, 1] tensor for each."""
    return upload(numpy.array(rows, numpy.float64).T, device)[:, :, None]


def _apply(warper: Warper, logits: Tensor, params: dict[int, SamplingParams]) -> None:
    all_rows, size = list(params), max(1, _PASS_ELEMENTS // logits.shape[1])
    for start in range(0, len(all_rows), size):
        rows = all_rows[start : start + size]
        indices = upload(numpy.array(rows), logits.device)
        logits.index_copy_(0, indices, warper(logits.index_select(0, indices), [params[row] for row in rows]))


def _smoothing_and_temperature(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    factor, temperature = _upload_columns(
        [(p.smoothing_factor, 1 if p.temperature_last else p.temperature) for p in params], logits.device
    )
    scores = _subtract_max(logits)
    if any(p.smoothing_factor > 0 for p in params):
        scores = torch.where(factor > 0, scores.square().mul_(-_bounded(factor)), scores)
    return scores.div_(_bounded(temperature))


def _top_k_and_p(scores: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    width = scores.shape[1]
    top_k, top_p = _upload_columns([(min(p.top_k or width, width), p.top_p) for p in params], scores.device)
    ranked = scores.sort(dim=1, descending=True).values
    cutoff = ranked.gather(1, top_k.long() - 1)
    last_rank = _rank_reaching(_drop_below(ranked, cutoff).exp(), top_p)
    return _drop_below(scores, torch.where(top_p < 1, ranked.gather(1, last_rank), cutoff))


def _top_a_and_min_p(scores: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    top_a, min_p = _upload_columns([(p.top_a, p.min_p) for p in params], scores.device)
    # The most likely token has weight 1, so its probability is 1 over the sum.
    min_weight = torch.maximum(top_a / _exact_sum(scores.exp()), min_p).clamp_(max=1)
    return _drop_below(scores, min_weight.log_().float())


def _tail_free(scores: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Drops the tail, which starts once the sorted probabilities have had `tfs` of their total curvature."""
    (fraction,) = _upload_columns([(p.tfs,) for p in params], scores.device)
    ranked = scores.sort(dim=1, descending=True).values
    num_curved = _count_candidates(ranked) - 2
    curvature = pad(ranked.exp(), (0, 2)).diff(n=2).abs_()
    curvature.masked_fill_(torch.arange(scores.shape[1], device=scores.device) >= num_curved, 0)
    sums = _fixed_point(curvature).cumsum_(dim=1)
    last_rank = torch.searchsorted(sums, (fraction * sums[:, -1:]).long(), right=True)
    cutoff = ranked.gather(1, torch.minimum(last_rank, num_curved).clamp_(min=0))
    return _drop_below(scores, cutoff.masked_fill_(num_curved < 1, -torch.inf))


def _typical(scores: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Keeps the tokens whose surprisal is nearest the entropy, up to a total probability of `typical`."""
    (fraction,) = _upload_columns([(p.typical,) for p in params], scores.device)
    weights = scores.exp()
    distances = (scores + _mean_gap(scores, weights).float()).abs_()
    nearest_first, order = distances.sort(dim=1)
    farthest = nearest_first.gather(1, _rank_reaching(weights.gather(1, order), fraction))
    return _subtract_max(scores.masked_fill_(distances > farthest, -torch.inf))


def _temperature_last(scores: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    (temperature,) = _upload_columns([(p.temperature,) for p in params], scores.device)
    return scores.div_(_bounded(temperature))


def _dynamic_temperature(scores: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    low, high, exponent = _upload_columns(
        [(p.min_temperature, p.max_temperature, p.temperature_exponent) for p in params], scores.device
    )
    weights = scores.exp()
    entropy = _exact_sum(weights).log_() + _mean_gap(scores, weights)
    normalized = (entropy / _count_candidates(scores).clamp_(min=2).double().log_()).clamp_(0, 1)
    return scores.div_(_bounded(low + (high - low) * normalized**exponent))


def _xtc(scores: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Excludes top choices: drops the tokens that reach the threshold, but for spared ones and the lowest."""
    width = scores.shape[1]
    (threshold,) = _upload_columns([(p.xtc_threshold,) for p in params], scores.device)
    top = scores >= (threshold * _exact_sum(scores.exp())).log_().clamp_(min=-HUGE).float()
    spared = [
        numpy.frombuffer(p.xtc_spared, numpy.int32).astype(numpy.int64) + row * width
        for row, p in enumerate(params)
    ]
    top.view(-1).index_fill_(0, upload(numpy.concatenate(spared), scores.device), False)
    top.scatter_(1, torch.where(top, scores, torch.inf).argmin(dim=1, keepdim=True), False)
    return scores.masked_fill_(top, -torch.inf)


def _subtract_max(logits: Tensor) -> Tensor:
    return logits.sub_(logits.amax(dim=1, keepdim=True))


def _bounded(factors: Tensor) -> Tensor:
    """Keeps factors finite and nonzero in float32, so that no score becomes NaN."""
    return factors.clamp(_TINY, HUGE).float()


def _drop_below(scores: Tensor, cutoff: Tensor) -> Tensor:
    return scores.masked_fill_(scores < cutoff, -torch.inf)


def _count_candidates(scores: Tensor) -> Tensor:
    return (scores > -torch.inf).sum(dim=1, keepdim=True)


def _rank_reaching(weights: Tensor, fraction: Tensor) -> Tensor:
    """Returns the first index at which the cumulative weight reaches this fraction of the total."""
    sums = _fixed_point(weights).cumsum_(dim=1)
    return torch.searchsorted(sums, (fraction * sums[:, -1:]).ceil_().long()).clamp_(max=weights.shape[1] - 1)


def _mean_gap(scores: Tensor, weights: Tensor) -> Tensor:
    """Returns the expected distance of a sampled token's score from the maximum."""
    return _exact_sum(scores.clamp(min=-HUGE).mul_(weights).neg_()) / _exact_sum(weights)


def _exact_sum(weights: Tensor) -> Tensor:
    return _fixed_point(weights).sum(dim=1, keepdim=True).double() / _WEIGHT_SCALE


def _fixed_point(weights: Tensor) -> Tensor:
    return (weights * _WEIGHT_SCALE).long()
