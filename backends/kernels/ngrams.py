"""The n-gram embedding in plain torch. It tests the Triton kernels, and serves on CPUs and older GPUs."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu

from backends.kernels.batch import Batch
from backends.kernels.interface import NgramHash, NgramParams
from backends.kernels.recurrent import split_prefills
from backends.kernels.residual_lanes import norm_lanes
from backends.protocol.packed_step import NO_SLOT

MIN_SCORE = 1e-6  # in magnitude, before its square root


def list_segments(batch: Batch) -> list[tuple[int, int, int, int]]:
    """Cuts the step wherever a state is saved. Returns each piece's start, stop, source and target slot."""
    host, count = batch.host, batch.step.num_decodes
    slots = zip(host.state_sources[:count].tolist(), host.state_targets[:count].tolist(), strict=True)
    segments = [(row, row + 1, source, target) for row, (source, target) in enumerate(slots)]
    for source, pieces in split_prefills(batch):
        for start, stop, target in pieces:
            segments.append((start, stop, source, target))
            source = target
    return segments


class ReferenceNgrams:
    def hash_ngrams(self, params: NgramHash, history: Tensor, batch: Batch) -> Tensor:
        token_ids, length = batch.device.token_ids, len(params.multipliers)
        windows = _with_history(token_ids, history, params.end_token, batch)
        ngrams = torch.cat([window.unfold(0, length, 1) for _, window in windows]).flip(1).long()
        hashed, has_ended, hashes = (
            ngrams[:, 0] * params.multipliers[0],
            torch.zeros_like(token_ids).bool(),
            [],
        )
        for tokens, multiplier in zip(ngrams.T[1:], params.multipliers[1:], strict=True):
            has_ended |= tokens == params.end_token
            hashed = hashed ^ tokens.masked_fill(has_ended, params.end_token) * multiplier
            hashes.append(hashed)
        by_head = torch.stack(hashes, 1).repeat_interleave(len(params.head_rows) // len(hashes), 1)
        return by_head % params.head_rows + params.head_starts

    def add_ngram_values(
        self, lanes: Tensor, projected: Tensor, params: NgramParams, conv_states: Tensor, batch: Batch
    ) -> None:
        keys, values = projected.view(len(lanes), -1, lanes.shape[2]).tensor_split([-1], 1)
        scores = norm_lanes(keys, params.key_norm).mul_(norm_lanes(lanes, params.query_norm))
        scores = scores.sum(2, keepdim=True) * lanes.shape[2] ** -0.5
        gated = (scores.abs().clamp_(min=MIN_SCORE).sqrt_() * scores.sign()).sigmoid_() * values
        lanes += gated
        inputs = norm_lanes(gated, params.conv_norm).flatten(1).to(lanes.dtype)
        del gated
        dilation = conv_states.shape[1] // (params.conv_weight.shape[1] - 1)
        for tokens, window in _with_history(inputs, conv_states, 0, batch):
            output = lanes.flatten(1)[tokens]
            convolved = torch.zeros_like(output, dtype=torch.float32)
            for tap, weight in enumerate(params.conv_weight.unbind(1)):
                convolved.addcmul_(window[tap * dilation :][: len(output)], weight)
            output += silu(convolved, inplace=True)


def _with_history(inputs: Tensor, states: Tensor, fill: int, batch: Batch) -> Iterator[tuple[slice, Tensor]]:
    """Yields each segment's tokens, and their inputs behind the earlier ones. Saves the last ones."""
    for start, stop, source, target in list_segments(batch):
        earlier = torch.full_like(states[0], fill) if source == NO_SLOT else states[source]
        window = torch.cat([earlier, inputs[start:stop]])
        if target != NO_SLOT:
            states[target] = window[stop - start :]
        yield slice(start, stop), window
