"""What one step makes of its results: tokens, logprobs and pooled states, on their way back to the host."""

import time
from collections.abc import Callable
from itertools import accumulate

import numpy
import torch
from torch import Tensor

from backends.engine.draws import describe_draws
from backends.engine.sampler import Draw, draw_tokens
from backends.engine.sequence import Step
from backends.model.batch import upload
from backends.model.transformer import Transformer
from backends.requests import Logprobs
from backends.workers.messages import Failure
from loaders.planning.memory import SAMPLER_BLOCK_ELEMENTS

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot carry
_ALIGNED_ELEMENTS = 8  # Triton compiles another kernel for a block that does not start on 16 bytes


class Readout:
    """Its rows are the step's logit rows: first the draws, then those that score a given token."""

    def __init__(
        self,
        model: Transformer,
        describe: Callable[[], tuple[list[Draw], dict[int, Failure]]],
        given_tokens: list[int],
        top_counts: list[int | None],
    ) -> None:
        self.draws_on_device: Tensor | None = None
        self.problems: dict[int, Failure] = {}  # by row
        self.pooled_sums: list[Tensor] = []
        self.waited_s = 0.0  # for the device
        self._model = model
        self._describe: Callable[[], tuple[list[Draw], dict[int, Failure]]] | None = describe
        self._draws: list[Draw] = []
        self._given_tokens = given_tokens
        self._top_counts = top_counts  # per row; None where no logprobs are wanted
        self._last_draws: Tensor | None = None
        self._guidance_scales: list[float] = []  # of the first pairs of rows
        self._pooled_rows: list[slice] = []
        self._drawn_blocks: list[Tensor] = []
        self._logprob_blocks: list[tuple[int, list[Tensor]]] = []
        self._host_draws: Tensor | None = None
        self._tokens: list[int] | None = None
        self._copied: torch.cuda.Event | None = None

    @classmethod
    def of_step(cls, step: Step, model: Transformer, previous: "Readout | None") -> "Readout":
        requests = [chunk.sequence.request for chunk in step.draws]
        given_tokens: list[int] = []
        top_counts, pooled_rows = [request.top_logprobs for request in requests], []
        first_rows = accumulate((chunk.stop - chunk.start for chunk in step.chunks), initial=0)
        for chunk, first_row in zip(step.chunks, first_rows, strict=False):
            if not (scored := chunk.scored):
                continue
            if chunk.sequence.request.pooling:
                offset = first_row - chunk.start
                pooled_rows.append(slice(offset + scored.start, offset + scored.stop))
            else:
                given_tokens += chunk.sequence.tokens[scored.start + 1 : scored.stop + 1]
                top_counts += [chunk.sequence.request.top_logprobs] * len(scored)
        last_tokens = previous.tokens if previous else list
        readout = cls(model, lambda: describe_draws(step.draws, last_tokens), given_tokens, top_counts)
        readout._last_draws = previous.draws_on_device if previous else None
        readout._guidance_scales = [request.guidance.scale for request in requests if request.guidance]
        readout._pooled_rows = pooled_rows
        return readout

    def take_hidden(self, hidden: Tensor) -> None:
        for rows in self._pooled_rows:
            total = self._model.final_states(hidden[rows]).sum(0, dtype=torch.float32)
            self.pooled_sums.append(total.to("cpu", non_blocking=True))

    def take_logits(self, first_row: int, logits: Tensor) -> None:
        if first_row == 0 and self._describe:
            self._draws, self.problems = self._describe()
        drawing_rows = min(max(len(self._draws) - first_row, 0), len(logits))
        block_rows = self._block_rows(logits)
        for start, stop in ((0, drawing_rows), (drawing_rows, len(logits))):
            for row in range(start, stop, block_rows):
                self._take_block(first_row + row, logits[row : min(row + block_rows, stop)])

    def close(self) -> None:
        """Call once all logits were taken."""
        self._describe = None  # or each step would keep all earlier ones alive
        if self._drawn_blocks:
            self.draws_on_device = torch.cat(self._drawn_blocks)
            self._host_draws = self.draws_on_device.to("cpu", non_blocking=True)
        if self._model.device.type == "cuda":
            self._copied = torch.cuda.Event()  # type: ignore[no-untyped-call]
            self._copied.record()

    def tokens(self) -> list[int]:
        """Waits for the step."""
        if self._tokens is None:
            if self._copied:
                begun_s = time.perf_counter()
                self._copied.synchronize()
                self.waited_s = time.perf_counter() - begun_s
            self._tokens = [] if self._host_draws is None else self._host_draws.tolist()
        return self._tokens

    def wait(self) -> tuple[list[int], dict[int, Logprobs]]:
        """The drawn tokens, and logprobs by row."""
        tokens, logprobs = self.tokens(), {}
        for first_row, block in self._logprob_blocks:
            columns = zip(*(tensor.tolist() for tensor in block), strict=True)
            for row, (chosen, top_values, top_ids) in enumerate(columns, first_row):
                if (count := self._top_counts[row]) is not None:
                    logprobs[row] = Logprobs(
                        chosen, list(zip(top_ids[:count], top_values[:count], strict=True))
                    )
        return tokens, logprobs

    def _block_rows(self, logits: Tensor) -> int:
        """Logits that need no copy are taken in one go."""
        most_rows = SAMPLER_BLOCK_ELEMENTS // logits.shape[1]
        if self._guidance_scales:  # whole pairs, and room for their further copies
            return 2 * max(1, most_rows // 4)
        plain = not any(draw.adjusts for draw in self._draws) and all(top is None for top in self._top_counts)
        if logits.shape[1] % _ALIGNED_ELEMENTS:
            most_rows -= most_rows % _ALIGNED_ELEMENTS
        return len(logits) if plain else max(1, most_rows)

    def _take_block(self, first_row: int, logits: Tensor) -> None:
        rows = slice(first_row, first_row + len(logits))
        if draws := self._draws[rows]:
            scales = self._guidance_scales[rows.start // 2 : rows.stop // 2]
            guided = _guided(logits, scales) if scales else logits
            tokens = draw_tokens(guided, draws, self._last_draws, self._model.kernels)
            self._drawn_blocks.append(tokens)
        else:
            given = self._given_tokens[rows.start - len(self._draws) : rows.stop - len(self._draws)]
            tokens = upload(numpy.array(given), logits.device)
        if counts := [count for count in self._top_counts[rows] if count is not None]:
            logprobs = logits.log_softmax(dim=1, dtype=torch.float32).clamp_(min=_LEAST_LOGPROB)
            chosen = logprobs.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
            results = [chosen, *logprobs.topk(min(max(counts), logits.shape[1]))]
            self._logprob_blocks.append((first_row, [part.to("cpu", non_blocking=True) for part in results]))


def _guided(logits: Tensor, scales: list[float]) -> Tensor:
    """The first rows are pairs of a sequence and its shadow. The sequence's logprobs are pushed away."""
    paired = 2 * len(scales)
    logprobs = logits[:paired].log_softmax(dim=1, dtype=torch.float32).clamp_(min=_LEAST_LOGPROB)
    guided = logits.to(torch.float32, copy=True)
    weights = upload(numpy.array(scales, numpy.float32)[:, None], logits.device)
    guided[0:paired:2] = torch.lerp(logprobs[1::2], logprobs[0::2], weights)
    return guided
