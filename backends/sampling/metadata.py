"""The sampler's inputs and its output.

A step's logits have a row for each token to sample, followed by a row for each prompt logprob.
"""

import hashlib
import struct
import time
from array import array
from dataclasses import dataclass
from itertools import accumulate

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from backends.protocol.messages import SequenceFailure
from backends.protocol.requests import Logprobs
from backends.protocol.sampling_params import SamplingParams
from backends.scheduler.sequence import Step
from backends.structured_output.constraint import ConstraintError

NO_TOKEN = -1  # sampled from a row whose logits are not finite, or whose mask is empty
GREEDY_BELOW = 1e-5  # a lower temperature counts as 0


@dataclass(slots=True)
class SamplingMetadata:
    top_logprobs: list[int | None]  # for each row; None if it needs no logprobs
    prompt_targets: list[int]  # for each row of prompt logprobs, the prompt's next token
    guidance_scales: list[float]  # for each leading pair of rows: a sequence and its negative sequence
    pooled_spans: list[slice]  # of the hidden states

    @classmethod
    def for_step(cls, step: Step) -> "SamplingMetadata":
        requests = [chunk.sequence.request for chunk in step.sampling_chunks]
        scales = [request.guidance.scale for request in requests if request.guidance]
        metadata = cls([request.top_logprobs for request in requests], [], scales, [])
        offsets = accumulate((chunk.stop - chunk.start for chunk in step.chunks), initial=0)
        for chunk, offset in zip(step.chunks, offsets, strict=False):
            if not (scored := chunk.scored):
                continue
            if chunk.sequence.request.pooling:
                shift = offset - chunk.start
                metadata.pooled_spans.append(slice(shift + scored.start, shift + scored.stop))
            else:
                metadata.prompt_targets += chunk.sequence.tokens[scored.start + 1 : scored.stop + 1]
                metadata.top_logprobs += [chunk.sequence.request.top_logprobs] * len(scored)
        return metadata


@dataclass(slots=True)
class SampleRow:
    """Everything but the logits that decides one sampled token."""

    params: SamplingParams
    position: int  # of the token to sample
    history: "array[int]"  # the prompt, and the output that has reached the host
    prompt_length: int
    prev_sample_index: int = -1  # where the previous step's samples hold a token that `history` lacks
    banned: frozenset[int] = frozenset()  # the stop tokens, until min_tokens is reached
    mask: NDArray[numpy.bool_] | None = None  # the tokens that a constraint allows; it overrides every ban

    def uniform(self, purpose: bytes = b"") -> float:
        """Returns a random number that depends only on the seed and the position, not on the batch."""
        key = struct.pack("<QQ", self.params.seed, self.position) + purpose
        digest = hashlib.blake2b(key, digest_size=8).digest()
        return (int.from_bytes(digest, "little") >> 40) / 2**24  # exact in float32, so it stays below 1

    @property
    def needs_processors(self) -> bool:
        params = self.params
        return bool(
            self.banned
            or self.mask is not None
            or params.logit_bias
            or params.banned_tokens
            or params.allowed_tokens
            or params.has_penalties
            or params.dry_multiplier > 0
            or self.needs_warpers
        )

    @property
    def needs_warpers(self) -> bool:
        return self.params.temperature >= GREEDY_BELOW and (self.params.needs_warpers or self.applies_xtc)

    @property
    def applies_xtc(self) -> bool:
        return self.params.xtc_probability > 0 and self.uniform(b"xtc") < self.params.xtc_probability


class SamplerOutput:
    """A step's results on their way to the host. The host tensors are valid only after `wait_for_tokens`."""

    def __init__(self, top_logprobs: list[int | None]) -> None:
        self.device_tokens: Tensor | None = None  # the next step reads its input from these
        self.host_tokens: Tensor | None = None
        self.host_logprobs: list[tuple[int, list[Tensor]]] = []  # first row, [chosen, top values, top ids]
        self.pooled_sums: list[Tensor] = []
        self.copied: torch.cuda.Event | None = None
        self.failures: dict[int, SequenceFailure] = {}  # by row
        self.waited_s = 0.0
        self._top_logprobs = top_logprobs
        self._tokens: list[int] | None = None

    def wait_for_tokens(self) -> list[int]:
        if self._tokens is None:
            if self.copied:
                start_s = time.perf_counter()
                self.copied.synchronize()
                self.waited_s = time.perf_counter() - start_s
            self._tokens = [] if self.host_tokens is None else self.host_tokens.tolist()
        return self._tokens

    def logprobs(self) -> dict[int, Logprobs]:
        by_row = {}
        for first_row, tensors in self.host_logprobs:
            columns = zip(*(tensor.tolist() for tensor in tensors), strict=True)
            for row, (chosen, values, ids) in enumerate(columns, first_row):
                if (count := self._top_logprobs[row]) is not None:
                    by_row[row] = Logprobs(chosen, list(zip(ids[:count], values[:count], strict=True)))
        return by_row


def build_sample_rows(
    step: Step, previous: SamplerOutput | None
) -> tuple[list[SampleRow], dict[int, SequenceFailure]]:
    """Also returns the failed constraints by row. Waits for the previous step if a row needs its token."""
    rows, failures = [], {}
    for index, chunk in enumerate(step.sampling_chunks):
        sequence = chunk.sequence
        request, prompt_length = sequence.request, sequence.prompt_length
        may_stop = chunk.stop - prompt_length >= request.min_tokens
        banned = frozenset() if may_stop else request.stop_token_ids
        row = SampleRow(
            request.sampling, chunk.stop, sequence.tokens, prompt_length, chunk.prev_sample_index, banned
        )
        if chunk.draft_tokens:
            row.history = row.history + array("i", chunk.draft_tokens)
        elif chunk.prev_sample_index >= 0 and (sequence.constraint or request.sampling.needs_host_history):
            assert previous
            newest = max(previous.wait_for_tokens()[chunk.prev_sample_index], 0)
            row.history, row.prev_sample_index = row.history + array("i", [newest]), -1
        if sequence.constraint:
            start_s = time.thread_time()
            try:
                row.mask = sequence.constraint.token_mask(row.history[prompt_length:])
            except ConstraintError as error:
                failures[index] = SequenceFailure(sequence.id, str(error), error.unsatisfiable)
            sequence.mask_s = time.thread_time() - start_s
        rows.append(row)
    return rows, failures
