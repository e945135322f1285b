"""The sampler's inputs and its output.

A step's logits have a row for each token to sample, followed by a row for each prompt logprob.
"""

import hashlib
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from backends.protocol.messages import SequenceFailure
from backends.protocol.requests import Logprobs
from backends.protocol.sampling_params import SamplingParams
from backends.scheduler.sequence import Step
from backends.structured_output.constraint import ConstraintError
from backends.structured_output.token_mask import TokenLists, TokenMask

NO_TOKEN = -1  # sampled from a row whose logits are not finite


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
        end = 0
        for chunk in step.chunks:
            end += chunk.stop - chunk.start
            if not (scored := chunk.scored):
                continue
            if chunk.sequence.request.pooling:
                shift = end - chunk.stop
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
    prompt_length: int
    table_start: int = 0  # of its sequence's block table, through which penalties read the earlier tokens
    mask: TokenMask | None = None  # the tokens that its constraint and its token lists allow

    def uniform(self, purpose: bytes = b"") -> float:
        """Returns a random number that depends only on the seed and the position, not on the batch."""
        key = struct.pack("<QQ", self.params.seed, self.position) + purpose
        digest = hashlib.blake2b(key, digest_size=8).digest()
        return (int.from_bytes(digest, "little") >> 40) / 2**24  # exact in float32, so it stays below 1

    @property
    def needs_processors(self) -> bool:
        return self.mask is not None or self.params.changes_logits or self.needs_warpers

    @property
    def needs_warpers(self) -> bool:
        params = self.params
        return not params.is_greedy and (
            params.needs_warpers or (params.xtc_probability > 0 and self.applies_xtc)
        )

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
    step: Step, table_starts: Sequence[int], vocab_size: int
) -> tuple[list[SampleRow], dict[int, SequenceFailure]]:
    """Waits for the constraints' masks, and also returns the constraints that failed, by row."""
    rows: list[SampleRow] = []
    failures = {}
    for chunk, table_start in zip(step.chunks, table_starts, strict=False):
        if not chunk.samples:
            continue
        sequence, mask = chunk.sequence, None
        request = sequence.request
        if sequence.mask_job:
            sequence.mask_job.result()
            if isinstance(result := sequence.mask, ConstraintError):
                failures[len(rows)] = SequenceFailure(sequence.id, str(result), result.unsatisfiable)
            else:
                mask = result
        may_stop = chunk.stop - sequence.prompt_length >= request.min_tokens
        if TokenLists.applies_to(request, may_stop):
            sequence.token_lists = sequence.token_lists or TokenLists(request, vocab_size)
            mask = sequence.token_lists.narrow(mask, may_stop)
        rows.append(SampleRow(request.sampling, chunk.stop, sequence.prompt_length, table_start, mask))
    return rows, failures
