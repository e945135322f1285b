"""What workers count as they serve, by host clocks alone. All of it only rises."""

from typing import TypeVar

import msgspec
from msgspec.structs import astuple


class StepCounters(msgspec.Struct, array_like=True):
    """A leader's steps. Each lasts from the landing before it, or from its start if the engine was idle."""

    steps: int = 0
    tokens: int = 0
    logit_tokens: int = 0
    context_tokens: int = 0  # read from the cache
    attention_pairs: int = 0  # of a row and a token that it looks at
    prefill_s: float = 0.0  # a step that does both is divided by its rows
    decode_s: float = 0.0
    device_s: float = 0.0  # of those two: waiting for the device or a link, or computing on a CPU
    running_request_s: float = 0.0
    waiting_request_s: float = 0.0
    batch_full_s: float = 0.0  # a request was left waiting for max_batch_size
    cache_full_s: float = 0.0  # or for pages

    @property
    def busy_s(self) -> float:
        return self.prefill_s + self.decode_s


class ShardTimes(msgspec.Struct, frozen=True, array_like=True):
    """One worker's seconds. With NCCL they tell nothing, since its calls only queue work."""

    running_s: float = 0.0  # inside steps, the three below included
    reducing_s: float = 0.0  # in collectives with the rest of its stage
    receiving_s: float = 0.0
    sending_s: float = 0.0
    clock_s: float = 0.0  # when a heartbeat carried them


Counters = TypeVar("Counters", StepCounters, ShardTimes)


def since(earlier: Counters, later: Counters) -> Counters:
    return type(later)(*(new - old for old, new in zip(astuple(earlier), astuple(later), strict=True)))
