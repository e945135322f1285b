"""Draft tokens that the device is still computing while the step that verifies them is queued."""

import time

import torch
from torch import Tensor

from backends.scheduler.sequence import Step


class PendingDrafts:
    """Until `wait` returns, the step's chunks hold indices into `device_tokens` in place of draft tokens.

    The forward pass reads them on the device, as it would the previous step's samples. Only the sampler and
    the scheduler need them on the host.
    """

    def __init__(self, step: Step, device_tokens: Tensor) -> None:
        self.device_tokens = device_tokens
        self._host_tokens = device_tokens.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if device_tokens.is_cuda else None
        self._chunks = [chunk for chunk in step.chunks if chunk.draft_tokens]
        for chunk in self._chunks:
            chunk.prev_sample_index = chunk.draft_tokens[-1]

    def wait(self) -> float:
        """Puts the draft tokens into the step's chunks, and returns the seconds that it waited for them."""
        start_s = time.perf_counter()
        if self._copied:
            self._copied.synchronize()
        tokens = self._host_tokens.tolist()
        for chunk in self._chunks:
            chunk.draft_tokens = tuple(tokens[index] for index in chunk.draft_tokens)
            chunk.prev_sample_index = -1
        return time.perf_counter() - start_s
