"""The bodies of the two generation routes. Where several spellings are sent, the first listed wins."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator, model_validator

from endpoints.body import Body, EmptyIsUnset
from endpoints.errors import quoted
from endpoints.openai.rule_parameters import RuleParameters
from endpoints.openai.sampler_parameters import SamplerParameters
from endpoints.openai.tools.parameters import FunctionCall, ToolCall, ToolParameters
from endpoints.openai.variations import VariationParameters

BUDGET_SPELLINGS = ("reasoning_budget_tokens", "reasoning_budget", "thinking_budget", "thinking_token_budget")


def _is_id_list(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def _read_texts_or_ids(value: Any) -> list[str | list[int]]:
    if isinstance(value, str) or _is_id_list(value):
        return [value]
    if isinstance(value, list) and value and all(isinstance(one, str) or _is_id_list(one) for one in value):
        return value
    raise ValueError("Input should be a string, a list of token ids, or a list of either, and no list empty")


TextsOrIds = Annotated[
    list[str | list[int]],
    PlainValidator(_read_texts_or_ids, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
]


def _read_stops(value: Any) -> list[str | int]:
    stops = value if isinstance(value, list) else [value]
    if any(type(stop) not in (str, int) for stop in stops):
        raise ValueError("Input should be a string, or a list of strings and token ids")
    return stops


def _read_logprobs(value: object) -> bool | int:
    if isinstance(value, int) and value >= 0:
        return value
    raise ValueError("Input should be true, false, or a number of alternatives")


def _join_text_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text":
            raise ValueError(f"Only parts of type 'text' are supported, and one has type {quoted(kind)}")
        if not isinstance(part.get("text"), str):
            raise ValueError("A part of type 'text' needs a string as its `text`")
    return "".join(part["text"] for part in content)


class StreamOptions(Body):
    include_usage: bool = False


class GenerationParameters(SamplerParameters, RuleParameters, VariationParameters):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64, description="-1 is the same as none")

    max_tokens: int | None = Field(
        default=None, ge=0, validation_alias=AliasChoices("max_tokens", "max_completion_tokens", "max_length")
    )
    min_tokens: int = Field(default=0, ge=0, validation_alias=AliasChoices("min_tokens", "min_length"))
    stop: Annotated[
        list[str | int], PlainValidator(_read_stops, json_schema_input_type=str | list[str | int])
    ] = Field(default=[], validation_alias=AliasChoices("stop", "stop_sequence"))
    ignore_eos: bool = Field(default=False, description="An end token may be drawn, and ends nothing")
    skip_special_tokens: bool = True

    logprobs: Annotated[bool | int, PlainValidator(_read_logprobs, json_schema_input_type=bool | int)] = False
    top_logprobs: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _let_a_format_end(self) -> Self:
        """SillyTavern sends its one switch under both names, and a ban yields to a complete format."""
        if self.ignore_eos and self.ban_eos_token and self.has_format:
            self.ignore_eos = False
        return self

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.logprobs)


class CompletionParameters(GenerationParameters):
    prompts: TextsOrIds = Field(validation_alias="prompt")
    echo: bool = False
    add_bos_token: bool | None = None

    @property
    def wants_logprobs(self) -> bool:
        """Here OpenAI's `logprobs` counts the alternatives, so 0 still reports the chosen tokens."""
        return self.logprobs is not False


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        str | None, BeforeValidator(_join_text_parts, json_schema_input_type=str | list[TextPart] | None)
    ] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[Annotated[list[ToolCall], Field(fail_fast=True)] | None, EmptyIsUnset] = None
    function_call: Annotated[FunctionCall | None, EmptyIsUnset] = None


class Reasoning(Body):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = Field(default=None, lt=2**63)


class ChatParameters(GenerationParameters, ToolParameters):
    messages: list[Message] = Field(
        min_length=1, fail_fast=True, examples=[[{"role": "user", "content": "Hello"}]]
    )
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    response_prefix: str = ""

    template_vars: dict[str, Any] = Field(
        default={}, validation_alias=AliasChoices("template_vars", "chat_template_kwargs")
    )
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    verbosity: str | None = None
    reasoning_budget_tokens: int | None = Field(
        default=None, lt=2**63, validation_alias=AliasChoices(*BUDGET_SPELLINGS)
    )
    reasoning_budget_message: str | None = Field(default=None, max_length=4096)
