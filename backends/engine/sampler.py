"""Picks a token from each row of logits, on the device, without ever waiting for it."""

import hashlib
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.engine.repetition import Penalties, dry_penalties, ranged_penalties
from backends.engine.shaping import columns, reshape_rows
from backends.kernels.interface import Kernels
from backends.model.batch import upload
from backends.sampling import Sampling

NO_TOKEN = -1  # drawn from a row whose logits are not numbers

_GREEDY_BELOW = 1e-5
_HUGE = 1e30

KernelRow = tuple[float, float, float, float, float]  # as `Kernels.sample` takes it


@dataclass(slots=True)
class Draw:
    sampling: Sampling
    position: int  # of the token to be drawn
    history: "array[int]"  # the prompt, then the output as far as the host knows it
    prompt_length: int
    source_row: int = -1  # if one more token of the output is among the last step's draws: its row
    banned: frozenset[int] = frozenset()
    allowed: NDArray[numpy.bool_] | None = None  # a guide's mask, which wins over every ban

    @property
    def adjusts(self) -> bool:
        """Whether this draw works on a copy of its logits."""
        sampling = self.sampling
        return bool(
            self.banned
            or self.allowed is not None
            or sampling.logit_bias
            or sampling.banned_tokens
            or sampling.allowed_tokens
            or sampling.penalizes
            or sampling.dry_multiplier > 0
            or self.reshapes
        )

    @property
    def reshapes(self) -> bool:
        return self.sampling.temperature >= _GREEDY_BELOW and (
            self.sampling.reshapes or self.excludes_top_choices
        )

    @property
    def excludes_top_choices(self) -> bool:
        chance = self.sampling.xtc_probability
        return chance > 0 and _uniform(self.sampling.seed, self.position, b"xtc") < chance


def draw_tokens(logits: Tensor, draws: Sequence[Draw], last_draws: Tensor | None, kernels: Kernels) -> Tensor:
    """A row's token depends on that row alone. `logits` is left as it is."""
    peaks, tokens = logits.max(dim=1)
    adjusted = {row: draw for row, draw in enumerate(draws) if draw.adjusts}
    if len(adjusted) == len(draws):
        tokens = _draw_adjusted(logits.to(torch.float32, copy=True), draws, last_draws, kernels)
    else:
        width = logits.shape[1]
        rows = [
            _greedy_row(width) if row in adjusted else _kernel_row(d, width) for row, d in enumerate(draws)
        ]
        tokens = _sample(logits, tokens, rows, kernels)
        if adjusted:
            places = upload(numpy.array(list(adjusted)), logits.device)
            copies = logits.index_select(0, places).float()
            tokens.index_copy_(0, places, _draw_adjusted(copies, [*adjusted.values()], last_draws, kernels))
    return torch.where(peaks.isfinite(), tokens, NO_TOKEN)


def _draw_adjusted(
    logits: Tensor, draws: Sequence[Draw], last_draws: Tensor | None, kernels: Kernels
) -> Tensor:
    _bias(logits, draws)
    _penalize_whole_sequences(logits, draws, last_draws)
    _penalize_by_order(logits, draws)
    logits.nan_to_num_(-_HUGE).clamp_(-_HUGE, _HUGE)  # an extreme penalty must not overflow into NaN
    _ban(logits, draws)

    reshaped = {row: draw.sampling for row, draw in enumerate(draws) if draw.reshapes}
    if reshaped:
        reshape_rows(logits, reshaped, [row for row in reshaped if draws[row].excludes_top_choices])
    width = logits.shape[1]
    rows = [
        (1, width, 1, 0, _uniform(d.sampling.seed, d.position)) if row in reshaped else _kernel_row(d, width)
        for row, d in enumerate(draws)
    ]
    tokens = _sample(logits, logits.argmax(dim=1), rows, kernels)
    for row, draw in enumerate(draws):
        if draw.allowed is not None and not draw.allowed[:width].any():
            tokens[row : row + 1].fill_(NO_TOKEN)
    return tokens


def _sample(logits: Tensor, best: Tensor, rows: Sequence[KernelRow], kernels: Kernels) -> Tensor:
    if not any(row[0] for row in rows):
        return best
    return kernels.sample(logits, best, upload(numpy.array(rows, numpy.float32), logits.device))


def _bias(logits: Tensor, draws: Sequence[Draw]) -> None:
    biases = {
        row * logits.shape[1] + token: bias
        for row, draw in enumerate(draws)
        for token, bias in draw.sampling.logit_bias.items()
    }
    if biases:
        places = upload(numpy.fromiter(biases, numpy.int64), logits.device)
        amounts = upload(numpy.fromiter(biases.values(), numpy.float32), logits.device)
        logits.view(-1).index_add_(0, places, amounts)


def _penalize_whole_sequences(logits: Tensor, draws: Sequence[Draw], last_draws: Tensor | None) -> None:
    """Counts on the device, where the latest token may still be."""
    device, width = logits.device, logits.shape[1]
    prompts, outputs, settings = [], [], [(1.0, 0.0, 0.0)] * len(draws)
    for row, draw in enumerate(draws):
        sampling = draw.sampling
        if sampling.penalizes and not sampling.penalty_range:
            places = numpy.array(draw.history, numpy.int64) + row * width
            prompts.append(places[: draw.prompt_length])
            outputs.append(places[draw.prompt_length :])
            settings[row] = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
    if not prompts:
        return

    counts = torch.zeros_like(logits)
    output_places = upload(numpy.concatenate(outputs), device)
    counts.view(-1).index_add_(0, output_places, counts.new_ones(len(output_places)))
    if last_draws is not None and any(draw.source_row >= 0 for draw in draws):
        source_rows = upload(numpy.array([[draw.source_row] for draw in draws]), device)
        pending = last_draws[source_rows.clamp(min=0)].clamp(min=0)
        counts.scatter_add_(1, pending, (source_rows >= 0).float())
    seen = counts > 0

    repetition, frequency, presence = columns(settings, device).float()
    counts.mul_(frequency).add_(seen * presence)
    seen.view(-1).index_fill_(0, upload(numpy.concatenate(prompts), device), True)
    torch.where(seen, _weakened(logits, repetition), logits, out=logits)
    logits.sub_(counts)


def _penalize_by_order(logits: Tensor, draws: Sequence[Draw]) -> None:
    ranged, dry = {}, {}
    for row, draw in enumerate(draws):
        if draw.sampling.penalty_range and draw.sampling.penalizes:
            ranged[row] = ranged_penalties(draw.sampling, draw.history, draw.prompt_length)
        if draw.sampling.dry_multiplier > 0:
            dry[row] = dry_penalties(draw.sampling, draw.history)
    _apply_penalties(logits, ranged)
    _apply_penalties(logits, dry)


def _apply_penalties(logits: Tensor, by_row: dict[int, Penalties]) -> None:
    if not any(len(penalties.tokens) for penalties in by_row.values()):
        return
    flat, width = logits.view(-1), logits.shape[1]
    places = upload(numpy.concatenate([p.tokens + row * width for row, p in by_row.items()]), flat.device)
    amounts = numpy.concatenate([(p.divisors, p.deductions) for p in by_row.values()], axis=1)
    divisors, deductions = upload(amounts, flat.device)
    flat.index_copy_(0, places, _weakened(flat.index_select(0, places), divisors).sub_(deductions))


def _weakened(logits: Tensor, divisors: Tensor) -> Tensor:
    return torch.where(logits > 0, logits / divisors, logits * divisors)


def _ban(logits: Tensor, draws: Sequence[Draw]) -> None:
    width = logits.shape[1]
    places: list[int] = []
    masks = {}
    for row, draw in enumerate(draws):
        bans = (draw.banned, draw.sampling.banned_tokens)
        if draw.allowed is not None or draw.sampling.allowed_tokens or sum(map(len, bans)) >= width:
            masks[row] = ~_drawable(draw, width)
        else:
            places += [row * width + token for tokens in bans for token in tokens]
    if places:
        logits.view(-1).index_fill_(0, upload(numpy.array(places), logits.device), -torch.inf)
    if masks:
        outside = numpy.zeros(logits.shape, numpy.bool_)
        for row, mask in masks.items():
            outside[row] = mask
        logits.masked_fill_(upload(outside, logits.device), -torch.inf)


def _drawable(draw: Draw, width: int) -> NDArray[numpy.bool_]:
    """Each list narrows what those before it leave, and is passed over if it would leave nothing."""
    mask = numpy.full(width, draw.allowed is None)
    if draw.allowed is not None:
        mask[: len(draw.allowed)] = draw.allowed[:width]
    sampling = draw.sampling
    for tokens, keeps in (
        (sampling.allowed_tokens, True),
        (draw.banned, False),
        (sampling.banned_tokens, False),
    ):
        if tokens:
            passing = numpy.full(width, not keeps)
            passing[numpy.fromiter(tokens, numpy.int64)] = keeps
            if (narrowed := mask & passing).any():
                mask = narrowed
    return mask


def _kernel_row(draw: Draw, width: int) -> KernelRow:
    sampling = draw.sampling
    if sampling.temperature < _GREEDY_BELOW:
        return _greedy_row(width)
    temperature, min_p = min(sampling.temperature, _HUGE), sampling.min_p
    if sampling.temperature_last and min_p:
        min_p **= 1 / temperature  # the same tokens pass this after the temperature as min_p before it
    top_k = min(sampling.top_k or width, width)
    return temperature, top_k, sampling.top_p, min_p, _uniform(sampling.seed, draw.position)


def _greedy_row(width: int) -> KernelRow:
    return 0, width, 1, 0, 0


def _uniform(seed: int, position: int, purpose: bytes = b"") -> float:
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position) + purpose, digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 40) / 2**24  # exact in float32, and so below 1
