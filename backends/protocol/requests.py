"""The requests that an engine takes, and the outputs and statistics that it sends back."""

from typing import Literal

import msgspec

from backends.protocol.counters import StepCounters
from backends.protocol.images import ImageSpan
from backends.protocol.sampling_params import SamplingParams

FinishReason = Literal["stop", "length"]
Pooling = Literal["mean", "last"]

NO_LORA = ""


class ReasoningSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    start: str  # the tags around the reasoning
    end: str
    is_open: bool  # whether the prompt already ends inside the reasoning
    budget_tokens: int | None = None
    closing_ids: list[int] = []  # forced once the budget is spent; their text ends with `end`


class ConstraintSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an output must obey. The worker builds a `Constraint` from it."""

    grammar: str = ""  # in llguidance's Lark; it applies to the answer after the reasoning
    banned_strings: list[str] = []
    reasoning: ReasoningSpec | None = None
    opens_text: bool = False  # whether the tokenizer's prefix space will be stripped from the output
    markup: list[str] = []  # headers of the output format, in which banned strings are not looked for


class Guidance(msgspec.Struct, frozen=True):
    """Classifier-free guidance steers away from what the model would write after the negative prompt."""

    scale: float
    negative_prompt: list[int]  # not empty


class Request(msgspec.Struct, frozen=True, omit_defaults=True):
    """One sequence to generate.

    The caller guarantees that the prompt is not empty, that every id is in the vocabulary, that every
    number is finite, and that `len(prompt) + max_tokens` is within the model's `max_seq_len`.
    """

    prompt: list[int]
    max_tokens: int  # 0 runs only the prefill
    sampling: SamplingParams = SamplingParams()
    stop_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0  # stop tokens are banned until this many tokens were sampled
    top_logprobs: int | None = None  # None reports no logprobs; 0 only those of the chosen tokens
    score_prompt: bool = False  # also report the prompt's logprobs; needs `top_logprobs`
    constraint: ConstraintSpec | None = None
    guidance: Guidance | None = None
    lora_name: str | None = None  # a LoRA adapter's name, or NO_LORA; None applies all active ones
    pooling: Pooling | None = None  # report the prompt's last hidden states; needs `max_tokens` of 0
    images: tuple[ImageSpan, ...] = ()  # in the order of the prompt; needs a model with `vision`
    # `ServedModel.generate` sets the rest. Sequences take turns by caller, and then by group.
    caller: str = ""  # stands for an API key, and never contains one
    group_id: int = 0  # the same for all the sequences of one HTTP request
    cache_namespace: bytes = b""  # only sequences with the same one share cached prefixes


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    """The model's own log-probabilities at one position, before temperature and filters."""

    chosen: float
    top: list[tuple[int, float]]  # (token id, logprob), most likely first


class Output(msgspec.Struct, array_like=True, omit_defaults=True):
    """One token of one sequence."""

    sequence_id: int
    token_id: int | None  # None only when `max_tokens` is 0; a stop token is reported like any other
    finish_reason: FinishReason | None = None
    logprobs: Logprobs | None = None
    cached_tokens: int = 0  # on the first output: prompt tokens that came from the prefix cache
    prompt_logprobs: list[Logprobs] | None = None  # on the first output: for prompt[1:]
    embedding: bytes | None = None  # of a pooled prompt: a unit vector in float32


class EngineStats(msgspec.Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    projected_blocks: int = 0  # what all running and waiting sequences would use at their max_tokens
    preemptions: int = 0  # This field and those below count from the engine's start.
    reused_tokens: int = 0  # prefix cache hits
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    host_reused_tokens: int = 0  # the part of the prefix cache hits that came back from host memory
    counters: StepCounters = msgspec.field(default_factory=StepCounters)
