"""The workloads of `gpuloom bench`, and how each is scored."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median
from typing import Any, Literal

from loaders.errors import GpuloomError


class BenchError(GpuloomError):
    """The server cannot be timed as asked. No result is reported, rather than a wrong one."""


Measure = Literal["decode", "first_token", "throughput", "longest_gap", "speed_up"]
_UNITS: Mapping[Measure, str] = {
    "decode": "tokens/s",
    "first_token": "ms",
    "throughput": "tokens/s",
    "longest_gap": "ms",
    "speed_up": "times",
}
# These ids exist in every vocabulary, so the server's tokenizer need not be known.
PROMPT_IDS = range(300, 1000)
_SAMPLING = {"temperature": 0.8, "top_p": 0.9}
_PENALTIES = {
    "temperature": 0.7,
    "top_p": 0.8,
    "top_k": 20,
    "presence_penalty": 1.5,
    "repetition_penalty": 1.05,
}
# The array is too long to be finished, so every request generates all its tokens.
_RECORDS_SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 40}, "count": {"type": "integer"}},
        "required": ["name", "count"],
        "additionalProperties": False,
    },
}


@dataclass(frozen=True)
class Timing:
    """One finished request. The times are readings of one monotonic clock."""

    sent_s: float
    first_token_s: float
    last_token_s: float
    output_tokens: int
    first_arrival_fraction: float  # How much of the text arrived together with the first token.
    arrivals_s: Sequence[float] = ()  # Recorded only by workloads that measure gaps.


@dataclass(frozen=True)
class Workload:
    """A number of completion requests, which are sent at once unless the measure is `speed_up`."""

    name: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    measure: Measure
    sampling: Mapping[str, Any] = field(default_factory=lambda: {"temperature": 0})
    json_schema: Mapping[str, Any] | None = None
    late_prompt_tokens: int = 0  # The prompt of one more request, sent once all the others are decoding.
    prefix_tokens: int = 0  # The length of a prefix shared by all prompts.
    turns: int = 1  # Each request is sent this many times, as soon as the last turn has been answered.

    @property
    def context_tokens(self) -> int:
        """The longest sequence. Each turn adds as many tokens as the first added to the shared prefix."""
        own_tokens = self.turns * (self.prompt_tokens - self.prefix_tokens)
        return max(self.prefix_tokens + own_tokens + self.output_tokens, self.late_prompt_tokens + 1)

    def fresh_prompts(self) -> list[list[list[int]]]:
        """Returns each request's prompts, by turn."""
        # Unseeded on purpose: a second invocation would otherwise hit the server's prefix cache.
        choices, added = random.Random().choices, self.prompt_tokens - self.prefix_tokens
        prefix = choices(PROMPT_IDS, k=self.prefix_tokens)
        conversations = (prefix + choices(PROMPT_IDS, k=self.turns * added) for _ in range(self.requests))
        return [
            [ids[: self.prompt_tokens + turn * added] for turn in range(self.turns)] for ids in conversations
        ]

    @property
    def unit(self) -> str:
        return _UNITS[self.measure]

    def score(self, timings: Sequence[Timing]) -> float:
        match self.measure:
            case "decode":
                return median(map(_decode_tokens_per_s, timings))
            case "first_token":
                return first_token_ms(timings)
            case "throughput":
                start_s = min(timing.sent_s for timing in timings)
                end_s = max(timing.last_token_s for timing in timings)
                return sum(timing.output_tokens for timing in timings) / (end_s - start_s)
            case "longest_gap":
                return _longest_gap_ms(timings[:-1], late=timings[-1])
            case "speed_up":
                return first_token_ms(timings[:1]) / first_token_ms(timings[1:])


WORKLOADS = (
    Workload("single", requests=1, prompt_tokens=128, output_tokens=256, measure="decode"),
    Workload("prompt", requests=1, prompt_tokens=4096, output_tokens=1, measure="first_token"),
    Workload("team", requests=32, prompt_tokens=512, output_tokens=256, measure="throughput"),
    Workload("full", requests=256, prompt_tokens=512, output_tokens=256, measure="throughput"),
    Workload("long", requests=8, prompt_tokens=7680, output_tokens=256, measure="throughput"),
)
_OPTIONAL_WORKLOADS = (
    Workload(
        "stall", 32, prompt_tokens=512, output_tokens=256, measure="longest_gap", late_prompt_tokens=7680
    ),
    Workload("prefix", 2, prompt_tokens=4096 + 16, output_tokens=1, measure="speed_up", prefix_tokens=4096),
    Workload("deep_prompt", requests=1, prompt_tokens=30_000, output_tokens=1, measure="first_token"),
    Workload("deep", requests=1, prompt_tokens=30_000, output_tokens=256, measure="decode"),
    Workload("few", requests=4, prompt_tokens=512, output_tokens=256, measure="throughput"),
    Workload(
        "agents", 8, 12_288 + 1024, output_tokens=128, measure="throughput", prefix_tokens=12_288, turns=4
    ),
    Workload("json", 32, 512, 256, "throughput", sampling={"temperature": 1}, json_schema=_RECORDS_SCHEMA),
    Workload("penalties", 32, 512, 256, "throughput", sampling=_PENALTIES),
)


def choose_workloads(choices: Sequence[str]) -> list[Workload]:
    """Each choice is a comma-separated list of names. With no choice, the default workloads run."""
    known = {workload.name: workload for workload in WORKLOADS}
    defaults = list(known)
    for name in ("single", "full"):
        known[f"{name}-sampled"] = replace(known[name], name=f"{name}-sampled", sampling=_SAMPLING)
    known |= {workload.name: workload for workload in _OPTIONAL_WORKLOADS}
    names = [name.strip().lower() for choice in choices for name in choice.split(",")]
    for name in names:
        if name not in known:
            raise BenchError(f"there is no workload {name!r}; choose among {', '.join(known)}")
    return [known[name] for name in dict.fromkeys(names or defaults)]


def first_token_ms(timings: Sequence[Timing]) -> float:
    return 1000 * median(timing.first_token_s - timing.sent_s for timing in timings)


def _longest_gap_ms(streams: Sequence[Timing], late: Timing) -> float:
    if any(stream.last_token_s < late.first_token_s for stream in streams):
        raise BenchError(
            "a stream ended before the late prompt's first token came, so its gaps cannot be timed; "
            f"the server must run {len(streams) + 1} requests at once"
        )
    # Any gap that overlaps the late prompt's prefill counts in full: a stalled stream has no arrival in it.
    return 1000 * max(
        end_s - start_s
        for stream in streams
        for start_s, end_s in pairwise(stream.arrivals_s)
        if end_s > late.sent_s and start_s < late.first_token_s
    )


def _decode_tokens_per_s(timing: Timing) -> float:
    # An answer that was held back and then sent in a burst would look like a very fast decoder.
    if timing.first_arrival_fraction > 0.5:
        raise BenchError(
            "most of the answer arrived at once, so decoding cannot be timed; is a proxy buffering it?"
        )
    return (timing.output_tokens - 1) / (timing.last_token_s - timing.first_token_s)
