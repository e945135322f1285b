"""What workers count for the bottleneck verdict. Times come from host clocks, and no counter ever falls."""

from typing import TypeVar

import msgspec
from msgspec.structs import astuple


class StepCounters(msgspec.Struct, array_like=True):
    """Totals over a leader's steps.

    A step lasts from when the previous step was collected, or from its own launch if the engine was idle.
    """

    steps: int = 0
    tokens: int = 0
    logit_tokens: int = 0
    context_tokens: int = 0  # read from the KV cache
    attention_pairs: int = 0  # of a query and a key
    prefill_s: float = 0.0  # a mixed step is divided between these two by its tokens
    decode_s: float = 0.0
    device_s: float = 0.0  # the part of both spent waiting for the device or a link, or computing on a CPU
    running_request_s: float = 0.0
    waiting_request_s: float = 0.0
    batch_full_s: float = 0.0  # while a request waited because of max_batch_size
    cache_full_s: float = 0.0  # while a request waited for KV cache blocks

    @property
    def busy_s(self) -> float:
        return self.prefill_s + self.decode_s


class ShardTimes(msgspec.Struct, frozen=True, array_like=True):
    """One worker's times, which mean nothing with NCCL since its calls only enqueue work, and its counts."""

    running_s: float = 0.0  # inside steps, including the next three
    reducing_s: float = 0.0  # in tensor-parallel collectives
    receiving_s: float = 0.0
    sending_s: float = 0.0
    clock_s: float = 0.0  # when a heartbeat carried these times
    # An offloaded expert counts once for each step that needs it, however many tokens that step gives it.
    expert_hits: int = 0
    expert_misses: int = 0
    fetched_bytes: int = 0  # copied from host memory for those misses

    @property
    def computing_s(self) -> float:
        return self.running_s - self.reducing_s - self.receiving_s - self.sending_s


_Counters = TypeVar("_Counters", StepCounters, ShardTimes)


def since(earlier: _Counters, later: _Counters) -> _Counters:
    return type(later)(*(new - old for old, new in zip(astuple(earlier), astuple(later), strict=True)))
