"""Samples tokens and computes logprobs on the device. Nothing here waits for the device."""

from collections.abc import Sequence
from itertools import chain

import numpy
import torch
from torch import Tensor

from backends.kernels.batch import upload
from backends.kernels.sampling import HUGE, PagedTokens, SamplingKernels
from backends.layers.decoder import Transformer
from backends.sampling.logits_processors import apply_logits_processors
from backends.sampling.metadata import NO_TOKEN, SamplerOutput, SampleRow, SamplingMetadata
from backends.sampling.warpers import apply_warpers
from loaders.planner.memory import SAMPLER_CHUNK_ELEMENTS

_MIN_LOGPROB = -9999.0  # OpenAI's substitute for minus infinity, which JSON cannot carry
_ALIGNED_ELEMENTS = 8  # Triton compiles another kernel for a tensor that is not aligned to 16 bytes.
# Without warpers or logprobs, a pass needs only one float32 copy, so this many more rows fit in its memory.
_LEAN_PASS_FACTOR = 3

KernelRow = tuple[float, float, float, float, float]  # temperature, top-k, top-p, min-p, a uniform number


class Sampler:
    """Builds the output of one step. Call `sample` for each slice of logits, and then `finish`."""

    def __init__(self, model: Transformer, metadata: SamplingMetadata, context: PagedTokens) -> None:
        self.output = SamplerOutput(metadata.top_logprobs)
        self._model = model
        self._metadata = metadata
        self._context = context
        self._sampled: list[Tensor] = []

    def pool_hidden_states(self, hidden: Tensor) -> None:
        for span in self._metadata.pooled_spans:
            total = self._model.final_norm(hidden[span]).sum(0, dtype=torch.float32)
            self.output.pooled_sums.append(total.to("cpu", non_blocking=True))

    def sample(self, logits: Tensor, first_row: int, rows: list[SampleRow]) -> None:
        """`logits` begins at `first_row` of the step's logits, and `rows` covers the whole step."""
        num_samples = min(max(len(rows) - first_row, 0), len(logits))
        size = self._rows_per_pass(logits, rows)
        for start, stop in ((0, num_samples), (num_samples, len(logits))):
            for index in range(start, stop, size):
                self._sample_pass(logits[index : min(index + size, stop)], first_row + index, rows)

    def finish(self) -> SamplerOutput:
        output = self.output
        if self._sampled:
            output.device_tokens = torch.cat(self._sampled)
            output.host_tokens = output.device_tokens.to("cpu", non_blocking=True)
        if self._model.device.type == "cuda":
            output.copied = torch.cuda.Event()  # type: ignore[no-untyped-call]
            output.copied.record()
        return output

    def _rows_per_pass(self, logits: Tensor, rows: list[SampleRow]) -> int:
        """Bounds the float32 copies that logits processors, guidance and logprobs need."""
        max_rows = SAMPLER_CHUNK_ELEMENTS // logits.shape[1]
        if self._metadata.guidance_scales:  # Pairs must stay together, and guidance makes further copies.
            return 2 * max(1, max_rows // 4)
        if logits.shape[1] % _ALIGNED_ELEMENTS:
            max_rows -= max_rows % _ALIGNED_ELEMENTS
        if len(logits) <= max_rows:
            return len(logits)
        slow = [row for row in rows if row.needs_processors]
        has_logprobs = any(top is not None for top in self._metadata.top_logprobs)
        if has_logprobs or any(row.needs_warpers for row in slow):
            return max(1, max_rows)
        return max(1, _LEAN_PASS_FACTOR * max_rows) if slow else len(logits)

    def _sample_pass(self, logits: Tensor, start: int, rows: list[SampleRow]) -> None:
        metadata, stop = self._metadata, start + len(logits)
        if start < len(rows):
            scales = metadata.guidance_scales[start // 2 : stop // 2]
            guided = _apply_guidance(logits, scales) if scales else logits
            tokens = sample_tokens(guided, rows[start:stop], self._context, self._model.kernels)
            self._sampled.append(tokens)
        else:
            targets = metadata.prompt_targets[start - len(rows) : stop - len(rows)]
            tokens = upload(numpy.array(targets), logits.device)
        if counts := [count for count in metadata.top_logprobs[start:stop] if count is not None]:
            logprobs = logits.log_softmax(dim=1, dtype=torch.float32).clamp_(min=_MIN_LOGPROB)
            chosen = logprobs.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
            results = [chosen, *logprobs.topk(min(max(counts), logits.shape[1]))]
            self.output.host_logprobs.append((start, [part.to("cpu", non_blocking=True) for part in results]))


def _apply_guidance(logits: Tensor, scales: list[float]) -> Tensor:
    """Classifier-free guidance: moves each leading even row away from the negative row that follows it."""
    paired = 2 * len(scales)
    logprobs = logits[:paired].log_softmax(dim=1, dtype=torch.float32).clamp_(min=_MIN_LOGPROB)
    guided = logits.to(torch.float32, copy=True)
    weights = upload(numpy.array(scales, numpy.float32)[:, None], logits.device)
    guided[0:paired:2] = torch.lerp(logprobs[1::2], logprobs[0::2], weights)
    return guided


def sample_tokens(
    logits: Tensor, rows: Sequence[SampleRow], context: PagedTokens, kernels: SamplingKernels
) -> Tensor:
    """Samples each row independently of the others, and leaves `logits` unchanged.

    Most rows go straight to the sampling kernel. Only those that need logits processors are copied.
    """
    peaks, tokens = logits.max(dim=1)
    slow = {index: row for index, row in enumerate(rows) if row.needs_processors}
    if len(slow) == len(rows):
        tokens = _process_and_sample(logits, slow, context, kernels)
    else:
        width = logits.shape[1]
        plain = {
            i: _kernel_row(row, width)
            for i, row in enumerate(rows)
            if not (row.params.is_greedy or i in slow)
        }
        tokens = _run_kernel(logits, tokens, plain, kernels)
        if slow:
            indices = upload(numpy.array(list(slow)), logits.device)
            tokens.index_copy_(0, indices, _process_and_sample(logits, slow, context, kernels))
    return torch.where(peaks.isfinite(), tokens, NO_TOKEN)


def _process_and_sample(
    raw_logits: Tensor, by_index: dict[int, SampleRow], context: PagedTokens, kernels: SamplingKernels
) -> Tensor:
    logits, rows = apply_logits_processors(raw_logits, by_index, context, kernels), list(by_index.values())
    warped = {index: row.params for index, row in enumerate(rows) if row.needs_warpers}
    if warped:
        apply_warpers(logits, warped, xtc_rows=[index for index in warped if rows[index].applies_xtc])
    width = logits.shape[1]
    settings = {
        index: (1, width, 1, 0, row.uniform()) if index in warped else _kernel_row(row, width)
        for index, row in enumerate(rows)
        if not row.params.is_greedy
    }
    return _run_kernel(logits, logits.argmax(dim=1), settings, kernels)


def _run_kernel(
    logits: Tensor, argmax: Tensor, by_row: dict[int, KernelRow], kernels: SamplingKernels
) -> Tensor:
    """The rows that have no settings are greedy."""
    if not by_row:
        return argmax
    greedy = (0, logits.shape[1], 1, 0, 0)
    settings = chain.from_iterable(by_row.get(row, greedy) for row in range(len(logits)))
    return kernels.sample(
        logits, argmax, upload(numpy.fromiter(settings, numpy.float32), logits.device).view(-1, 5)
    )


def _kernel_row(row: SampleRow, width: int) -> KernelRow:
    params = row.params
    temperature, min_p = min(params.temperature, HUGE), params.min_p
    if params.temperature_last and min_p:
        min_p **= 1 / temperature  # The kernel applies the temperature first. This keeps the same tokens.
    return temperature, min(params.top_k or width, width), params.top_p, min_p, row.uniform()
