"""What a caller asks of an engine, and what comes back. These cross the process boundary as msgpack."""

from typing import Literal

import msgspec

from backends.bottleneck.counters import Work
from backends.guides.rules import Rules
from backends.sampling import Sampling

FinishReason = Literal["stop", "length"]
Pooling = Literal["mean", "last"]

NO_ADAPTER = ""


class Guidance(msgspec.Struct, frozen=True):
    """Classifier-free: away from what the model would write after the negative prompt."""

    scale: float
    negative_prompt: list[int]  # not empty


class Request(msgspec.Struct, frozen=True, omit_defaults=True):
    """One sequence to generate.

    The caller guarantees that the prompt is not empty, that every id is in the vocabulary, that every
    number is finite, and that `len(prompt) + max_tokens` is within the model's `max_seq_len`.
    """

    prompt: list[int]
    max_tokens: int  # 0 only reads the prompt
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0  # stop tokens cannot be drawn before this many
    top_logprobs: int | None = None  # None reports no logprobs; 0 only those of the chosen tokens
    score_prompt: bool = False  # also report the prompt's logprobs; needs `top_logprobs`
    rules: Rules | None = None
    guidance: Guidance | None = None
    adapter: str | None = None  # one by name, or NO_ADAPTER; None takes all that are active
    pooling: Pooling | None = None  # report the prompt's last hidden states; needs `max_tokens` of 0


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    """The model's own log-probabilities at one position, before temperature and filters."""

    chosen: float
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first


class Output(msgspec.Struct, array_like=True, omit_defaults=True):
    """One step's news of one sequence."""

    sequence_id: int
    token_id: int | None  # None only when `max_tokens` is 0; a stop token is reported like any other
    finish_reason: FinishReason | None = None
    logprobs: Logprobs | None = None
    cached_tokens: int = 0  # on the first output: prompt tokens that came from the prefix cache
    prompt_logprobs: list[Logprobs] | None = None  # on the first output: for prompt[1:]
    embedding: bytes | None = None  # of a pooled prompt: float32, of length 1


class EngineStats(msgspec.Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    promised_pages: int = 0  # what all that run or wait would hold at their max_tokens
    preemptions: int = 0  # this and those below count from the engine's start
    reused_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    work: Work = msgspec.field(default_factory=Work)
