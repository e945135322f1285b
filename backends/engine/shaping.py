"""The samplers that the sampling kernel lacks, as tensor operations that never wait for the device.

A stage takes scores: logits less their row's largest, and minus infinity where a token was dropped. It leaves
at least one token in each row. Sums are taken over integers, which are exact in any order, so a row comes out
the same in any batch. Tokens that tie at a filter's edge all pass, as in the kernel.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from backends.model.batch import upload
from backends.sampling import Sampling
from loaders.planning.memory import SAMPLER_BLOCK_ELEMENTS

# A stage takes about 40 bytes a score, and more where a GPU sorts. Pieces of this size leave it 80.
_PIECE_ELEMENTS = SAMPLER_BLOCK_ELEMENTS // 4
_WEIGHT_SCALE = 2.0**40  # times 2**23 tokens still fits int64
_TINY, _HUGE = 1e-30, 1e30

Stage = Callable[[Tensor, Sequence[Sampling]], Tensor]


def reshape_rows(logits: Tensor, samplings: dict[int, Sampling], excluding: Sequence[int]) -> None:
    """Applies all that follows the bans to these rows, and XTC to those of them in `excluding`.

    What is left of each is to be drawn from at temperature 1, with no filter.
    """
    stages: tuple[tuple[Stage, Callable[[Sampling], bool]], ...] = (
        (_smooth_and_heat, lambda sampling: True),
        (_top_k_and_p, lambda sampling: sampling.top_k > 0 or sampling.top_p < 1),
        (_top_a_and_min_p, lambda sampling: sampling.top_a > 0 or sampling.min_p > 0),
        (_tail_free, lambda sampling: sampling.tfs < 1),
        (_typical, lambda sampling: sampling.typical < 1),
        (_heat_last, lambda sampling: sampling.temperature_last and not sampling.has_dynamic_temperature),
        (_heat_by_entropy, lambda sampling: sampling.has_dynamic_temperature),
    )
    for stage, is_on in stages:
        _run(stage, logits, {row: sampling for row, sampling in samplings.items() if is_on(sampling)})
    _run(_exclude_top_choices, logits, {row: samplings[row] for row in excluding})


def columns(rows: Sequence[tuple[float, ...]], device: torch.device) -> Tensor:
    """One upload that unpacks into a float64 [rows, 1] tensor per setting."""
    return upload(numpy.array(rows, numpy.float64).T, device)[:, :, None]


def _run(stage: Stage, logits: Tensor, samplings: dict[int, Sampling]) -> None:
    for rows in _pieces(list(samplings), logits.shape[1]):
        places = upload(numpy.array(rows), logits.device)
        logits.index_copy_(0, places, stage(logits.index_select(0, places), [samplings[row] for row in rows]))


def _pieces(rows: list[int], width: int) -> Iterator[list[int]]:
    size = max(1, _PIECE_ELEMENTS // width)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _smooth_and_heat(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    factor, temperature = columns(
        [(s.smoothing_factor, 1 if s.temperature_last else s.temperature) for s in samplings], logits.device
    )
    scores = _centred(logits)
    if any(sampling.smoothing_factor > 0 for sampling in samplings):
        scores = torch.where(factor > 0, scores.square().mul_(-_bounded(factor)), scores)
    return scores.div_(_bounded(temperature))


def _top_k_and_p(scores: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    width = scores.shape[1]
    top_k, top_p = columns([(min(s.top_k or width, width), s.top_p) for s in samplings], scores.device)
    ranked = scores.sort(dim=1, descending=True).values
    least = ranked.gather(1, top_k.long() - 1)
    last_rank = _rank_reaching(_drop_below(ranked, least).exp(), top_p)
    return _drop_below(scores, torch.where(top_p < 1, ranked.gather(1, last_rank), least))


def _top_a_and_min_p(scores: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    top_a, min_p = columns([(s.top_a, s.min_p) for s in samplings], scores.device)
    # The likeliest token has weight 1, so its probability is 1 over the sum.
    least_weight = torch.maximum(top_a / _sum(scores.exp()), min_p).clamp_(max=1)
    return _drop_below(scores, least_weight.log_().float())


def _tail_free(scores: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """The tail starts where the sorted probabilities have done a share `tfs` of their bending."""
    (share,) = columns([(s.tfs,) for s in samplings], scores.device)
    ranked = scores.sort(dim=1, descending=True).values
    bends_count = _candidates(ranked) - 2
    bends = pad(ranked.exp(), (0, 2)).diff(n=2).abs_()
    bends.masked_fill_(torch.arange(scores.shape[1], device=scores.device) >= bends_count, 0)
    sums = _integers(bends).cumsum_(dim=1)
    last_rank = torch.searchsorted(sums, (share * sums[:, -1:]).long(), right=True)
    least = ranked.gather(1, torch.minimum(last_rank, bends_count).clamp_(min=0))
    return _drop_below(scores, least.masked_fill_(bends_count < 1, -torch.inf))


def _typical(scores: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Keeps the tokens whose surprise is nearest the entropy, up to a probability of `typical`."""
    (share,) = columns([(s.typical,) for s in samplings], scores.device)
    weights = scores.exp()
    distances = (scores + _mean_shortfall(scores, weights).float()).abs_()
    nearest_first, order = distances.sort(dim=1)
    farthest = nearest_first.gather(1, _rank_reaching(weights.gather(1, order), share))
    return _centred(scores.masked_fill_(distances > farthest, -torch.inf))


def _heat_last(scores: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    (temperature,) = columns([(s.temperature,) for s in samplings], scores.device)
    return scores.div_(_bounded(temperature))


def _heat_by_entropy(scores: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    low, high, exponent = columns(
        [(s.min_temperature, s.max_temperature, s.temperature_exponent) for s in samplings], scores.device
    )
    weights = scores.exp()
    entropy = _sum(weights).log_() + _mean_shortfall(scores, weights)
    evenness = (entropy / _candidates(scores).clamp_(min=2).double().log_()).clamp_(0, 1)
    return scores.div_(_bounded(low + (high - low) * evenness**exponent))


def _exclude_top_choices(scores: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Of the tokens at or above the threshold, only the least likely stays, and the spared ones."""
    width = scores.shape[1]
    (threshold,) = columns([(s.xtc_threshold,) for s in samplings], scores.device)
    top = scores >= (threshold * _sum(scores.exp())).log_().clamp_(min=-_HUGE).float()
    spared = [
        numpy.frombuffer(s.xtc_spared, numpy.int32).astype(numpy.int64) + row * width
        for row, s in enumerate(samplings)
    ]
    top.view(-1).index_fill_(0, upload(numpy.concatenate(spared), scores.device), False)
    top.scatter_(1, torch.where(top, scores, torch.inf).argmin(dim=1, keepdim=True), False)
    return scores.masked_fill_(top, -torch.inf)


def _centred(logits: Tensor) -> Tensor:
    return logits.sub_(logits.amax(dim=1, keepdim=True))


def _bounded(factors: Tensor) -> Tensor:
    """Neither 0 nor infinite in float32, either of which would make NaN of some score."""
    return factors.clamp(_TINY, _HUGE).float()


def _drop_below(scores: Tensor, least: Tensor) -> Tensor:
    return scores.masked_fill_(scores < least, -torch.inf)


def _candidates(scores: Tensor) -> Tensor:
    return (scores > -torch.inf).sum(dim=1, keepdim=True)


def _rank_reaching(weights: Tensor, share: Tensor) -> Tensor:
    """The first place where the running sum has this share of the whole."""
    sums = _integers(weights).cumsum_(dim=1)
    return torch.searchsorted(sums, (share * sums[:, -1:]).ceil_().long()).clamp_(max=weights.shape[1] - 1)


def _mean_shortfall(scores: Tensor, weights: Tensor) -> Tensor:
    """How far below the largest score a drawn token's is, on average."""
    return _sum(scores.clamp(min=-_HUGE).mul_(weights).neg_()) / _sum(weights)


def _sum(weights: Tensor) -> Tensor:
    return _integers(weights).sum(dim=1, keepdim=True).double() / _WEIGHT_SCALE


def _integers(weights: Tensor) -> Tensor:
    return (weights * _WEIGHT_SCALE).long()
