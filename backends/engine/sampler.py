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

from backends.kernels.interface import Kernels
from backends.model.batch import upload
from backends.sampling import Sampling

NO_TOKEN = -1  # drawn from a row whose logits are not numbers

_GREEDY_BELOW = 1e-5
_HUGE = 1e30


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
        sampling = self.sampling
        return bool(self.banned or sampling.logit_bias or sampling.penalizes or self.allowed is not None)


def draw_tokens(logits: Tensor, draws: Sequence[Draw], last_draws: Tensor | None, kernels: Kernels) -> Tensor:
    """A row's token depends on that row alone. `logits` is left as it is."""
    peaks, tokens = logits.max(dim=1)
    if any(draw.adjusts for draw in draws):
        logits = _adjust(logits.to(torch.float32, copy=True), draws, last_draws)
        tokens = logits.argmax(dim=1)
    if any(draw.sampling.temperature >= _GREEDY_BELOW for draw in draws):
        settings = numpy.array([_sampling_row(draw, logits.shape[1]) for draw in draws], numpy.float32)
        tokens = kernels.sample(logits, tokens, upload(settings, logits.device))
    return torch.where(peaks.isfinite(), tokens, NO_TOKEN)


def _adjust(logits: Tensor, draws: Sequence[Draw], last_draws: Tensor | None) -> Tensor:
    width, flat = logits.shape[1], logits.view(-1)
    biases = {
        row * width + token: bias
        for row, draw in enumerate(draws)
        for token, bias in draw.sampling.logit_bias.items()
    }
    if biases:
        places = upload(numpy.fromiter(biases, numpy.int64), logits.device)
        flat.index_add_(0, places, upload(numpy.fromiter(biases.values(), numpy.float32), logits.device))
    if any(draw.sampling.penalizes for draw in draws):
        _penalize(logits, draws, last_draws)
    logits.nan_to_num_(-_HUGE).clamp_(-_HUGE, _HUGE)  # an extreme penalty must not overflow into NaN
    bans = [(row, _bans_within_mask(draw)) for row, draw in enumerate(draws) if draw.banned]
    if banned := [row * width + token for row, tokens in bans for token in tokens]:
        flat.index_fill_(0, upload(numpy.array(banned), logits.device), -torch.inf)
    if masks := {row: draw.allowed[:width] for row, draw in enumerate(draws) if draw.allowed is not None}:
        outside = numpy.zeros(logits.shape, numpy.bool_)
        for row, mask in masks.items():
            outside[row, : len(mask)], outside[row, len(mask) :] = ~mask, True
        logits.masked_fill_(upload(outside, logits.device), -torch.inf)
    return logits


def _bans_within_mask(draw: Draw) -> frozenset[int]:
    if draw.allowed is None:
        return draw.banned
    lost = sum(bool(draw.allowed[token]) for token in draw.banned if token < len(draw.allowed))
    return draw.banned if lost < numpy.count_nonzero(draw.allowed) else frozenset()


def _penalize(logits: Tensor, draws: Sequence[Draw], last_draws: Tensor | None) -> None:
    device, width = logits.device, logits.shape[1]
    prompts, outputs = [], []
    for row, draw in enumerate(draws):
        if draw.sampling.penalizes:
            places = numpy.array(draw.history, numpy.int64) + row * width
            prompts.append(places[: draw.prompt_length])
            outputs.append(places[draw.prompt_length :])

    counts = torch.zeros_like(logits)
    output_places = upload(numpy.concatenate(outputs), device)
    counts.view(-1).index_add_(0, output_places, counts.new_ones(len(output_places)))
    if last_draws is not None and any(draw.source_row >= 0 for draw in draws):
        source_rows = upload(numpy.array([[draw.source_row] for draw in draws]), device)
        pending = last_draws[source_rows.clamp(min=0)].clamp(min=0)
        counts.scatter_add_(1, pending, (source_rows >= 0).float())
    seen = counts > 0

    repetition, frequency, presence = _columns(
        [
            (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
            for s in (d.sampling for d in draws)
        ],
        device,
    ).float()
    counts.mul_(frequency).add_(seen * presence)
    seen.view(-1).index_fill_(0, upload(numpy.concatenate(prompts), device), True)
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    torch.where(seen, repeated, logits, out=logits)
    logits.sub_(counts)


def _sampling_row(draw: Draw, width: int) -> tuple[float, ...]:
    sampling = draw.sampling
    temperature = 0.0 if sampling.temperature < _GREEDY_BELOW else min(sampling.temperature, _HUGE)
    top_k = min(sampling.top_k or width, width)
    return temperature, top_k, sampling.top_p, sampling.min_p, _uniform(sampling.seed, draw.position)


def _columns(rows: Sequence[tuple[float, ...]], device: torch.device) -> Tensor:
    """One upload that unpacks into a float64 [rows, 1] tensor per setting."""
    return upload(numpy.array(rows, numpy.float64).T, device)[:, :, None]


def _uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 40) / 2**24  # exact in float32, and so below 1
