"""The request bodies of chat and text completions. If several aliases are sent, the first one listed wins."""

import re
from contextlib import suppress
from itertools import filterfalse
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, PlainValidator, model_validator

from endpoints.generation.images.content import Content, ImagePart, TextPart, images_in, read_content
from endpoints.generation.parsers.lenient_json import MAX_DEPTH
from endpoints.generation.sampling import SamplerFields
from endpoints.http.body import Body, EmptyIsUnset
from endpoints.http.errors import ApiError
from endpoints.http.limits import check_json_size
from loaders.settings.limits import LimitSettings

_MAX_BANNED_STRINGS = 4096
_MAX_BANNED_CHARACTERS = 256
BUDGET_ALIASES = ("reasoning_budget_tokens", "reasoning_budget", "thinking_budget", "thinking_token_budget")
# Wider than OpenAI's rule, to allow the dotted names of MCP servers. No tool-call marker can match it.
_NAME = re.compile(r"[\w.:/-]{1,128}")
# Arguments are JSON inside a string, where the limits on a body do not see them.
_ARGUMENT_LIMITS = LimitSettings.model_construct(max_json_depth=MAX_DEPTH)
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")
_REASONING_FIELDS = ("reasoning", "thinking", "reasoning_text", "reasoning_details")


def field_aliases(kind: type[Body], name: str) -> list[str]:
    """Returns every name under which a request may send a field, in order of precedence."""
    field = kind.model_fields.get(name)
    aliases = field.validation_alias if field else None
    return [str(choice) for choice in aliases.choices] if isinstance(aliases, AliasChoices) else [name]


def _read_banned_strings(value: Any) -> list[str]:
    strings = value if isinstance(value, list) else [value]
    if len(strings) > _MAX_BANNED_STRINGS:
        raise ValueError(f"Input should have at most {_MAX_BANNED_STRINGS} strings")
    if not all(isinstance(string, str) for string in strings):
        raise ValueError("Input should be a string or a list of strings")
    if any(len(string) > _MAX_BANNED_CHARACTERS for string in strings):
        raise ValueError(f"Each string should have at most {_MAX_BANNED_CHARACTERS} characters")
    return [string for string in strings if string]


def _read_schema(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = msgspec.json.decode(value.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Input should be JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("Input should be a JSON Schema, as an object or as the text of one")
    return value


Schema = Annotated[dict[str, Any], PlainValidator(_read_schema, json_schema_input_type=dict[str, Any] | str)]


class ResponseFormat(Body):
    type: Literal["text", "json", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = Field(default=None, validation_alias=AliasChoices("json_schema", "schema"))

    @model_validator(mode="before")
    @classmethod
    def _require_type(cls, fields: object) -> object:
        """Without this check, a bare schema would be read as a request for plain text."""
        if isinstance(fields, dict) and fields.get("type") is None and any(fields.values()):
            raise ValueError("Input should have a `type`: 'text', 'json_object' or 'json_schema'")
        return fields


class ConstraintParameters(Body):
    response_format: ResponseFormat = ResponseFormat()
    json_schema: Schema = Field(default={})
    regex_pattern: str = ""
    grammar_string: str = Field(default="", description="GBNF if it holds `::=`, else Lark")
    banned_strings: Annotated[
        list[str], PlainValidator(_read_banned_strings, json_schema_input_type=str | list[str])
    ] = Field(default=[])

    @property
    def has_format(self) -> bool:
        texts = self.json_schema or self.regex_pattern or self.grammar_string
        return bool(texts) or self.response_format.type != "text"


def _check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError("A name has 1 to 128 letters, digits or characters of _ - . : /")
    return name


def _read_arguments(given: object) -> object:
    """Templates need an object. A call that was cut off or garbled is shown as it was, inside one."""
    value = given
    if isinstance(given, str):
        with suppress(ApiError, msgspec.MsgspecError, ValueError):
            check_json_size(given.encode(), _ARGUMENT_LIMITS)
            value = msgspec.json.decode(given.strip() or "{}")
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"invalid_arguments": given}


def _read_tool_choice(value: object) -> object:
    return {"type": value} if isinstance(value, str) else value


def _read_function_call(value: object) -> object:
    return {"type": "function", "function": value} if isinstance(value, dict) else {"type": value}


class Function(Body):
    name: Annotated[str, AfterValidator(_check_name)]
    description: str = ""
    parameters: dict[str, Any] = Field(default={})
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class ToolName(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolName] = Field(fail_fast=True)


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class FunctionCall(Body):
    name: str
    arguments: Annotated[
        dict[str, Any], BeforeValidator(_read_arguments, json_schema_input_type=str | dict[str, Any])
    ] = Field(default={})


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ToolParameters(Body):
    tools: list[Tool] = Field(default=[], fail_fast=True)
    tool_choice: Annotated[
        ToolChoice | None,
        BeforeValidator(
            _read_tool_choice, json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice
        ),
    ] = None
    parallel_tool_calls: bool = True
    functions: list[Function] = Field(default=[], fail_fast=True)
    function_call: Annotated[
        ToolChoice | None,
        BeforeValidator(_read_function_call, json_schema_input_type=Literal["none", "auto"] | FunctionName),
    ] = None


def _is_id_list(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def _read_texts_or_ids(value: Any) -> list[str | list[int]]:
    if isinstance(value, str) or _is_id_list(value):
        return [value]
    if isinstance(value, list) and value and all(isinstance(row, str) or _is_id_list(row) for row in value):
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


def _is_reasoning_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


def _reasoning_text(value: object) -> str:
    """Reads a string, or the parts in which Anthropic, Mistral and OpenRouter return reasoning."""
    if isinstance(value, list):
        return "".join(map(_reasoning_text, value))
    if isinstance(value, dict):
        return _reasoning_text(value.get("thinking") or value.get("text") or value.get("reasoning"))
    return value if isinstance(value, str) else ""


def _read_lora(value: object) -> object:
    if isinstance(value, str) or value is False or value is None:
        return value
    raise ValueError("Input should be an adapter's name, or false")


_AdapterName = str | Literal[False] | None


class LoraAndGuidanceParameters(Body):
    model: str | None = Field(default=None, max_length=1024)
    lora: Annotated[
        _AdapterName, PlainValidator(_read_lora, json_schema_input_type=_AdapterName), EmptyIsUnset
    ] = Field(default=None, description="One loaded adapter, or false for none. Unset: all that are active")
    cfg_scale: float = Field(
        default=1.0, ge=-100, le=100, validation_alias=AliasChoices("cfg_scale", "guidance_scale")
    )
    negative_prompt: Annotated[str | None, EmptyIsUnset] = None


class StreamOptions(Body):
    include_usage: bool = False


CacheSalt = Annotated[
    str, Field(max_length=1024, description="Only requests with the same salt share cached prefixes")
]


class GenerationParameters(SamplerFields, ConstraintParameters, LoraAndGuidanceParameters):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64, description="-1 is the same as none")
    cache_salt: CacheSalt = ""

    max_tokens: int | None = Field(
        default=None, ge=0, validation_alias=AliasChoices("max_tokens", "max_completion_tokens", "max_length")
    )
    min_tokens: int = Field(default=0, ge=0, validation_alias=AliasChoices("min_tokens", "min_length"))
    stop: Annotated[
        list[str | int], PlainValidator(_read_stops, json_schema_input_type=str | list[str | int])
    ] = Field(default=[], validation_alias=AliasChoices("stop", "stop_sequence"))
    ignore_eos: bool = Field(default=False, description="EOS may be sampled, but does not stop generation")
    skip_special_tokens: bool = True

    logprobs: Annotated[bool | int, PlainValidator(_read_logprobs, json_schema_input_type=bool | int)] = False
    top_logprobs: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _let_structured_output_end(self) -> Self:
        """SillyTavern sets both of these from one switch. Structured output must still be able to end."""
        if self.ignore_eos and self.ban_eos_token and self.has_format:
            self.ignore_eos = False
        return self

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.logprobs)


class CompletionParameters(GenerationParameters):
    prompts: TextsOrIds = Field(validation_alias="prompt")
    suffix: str = Field(default="", description="The text that follows the completion")
    echo: bool = False
    add_bos_token: bool | None = None

    @property
    def wants_logprobs(self) -> bool:
        """In text completions `logprobs` is the number of alternatives, so 0 still reports sampled tokens."""
        return self.logprobs is not False


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        Content | None,
        PlainValidator(read_content, json_schema_input_type=str | list[TextPart | ImagePart] | None),
    ] = None
    name: str | None = Field(default=None, validation_alias=AliasChoices("name", "tool_name"))
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[Annotated[list[ToolCall], Field(fail_fast=True)] | None, EmptyIsUnset] = None
    function_call: Annotated[FunctionCall | None, EmptyIsUnset] = None

    @model_validator(mode="before")
    @classmethod
    def _gather_reasoning(cls, fields: object) -> object:
        """Clients send back a reply's reasoning in the form that some other server gave it."""
        if not isinstance(fields, dict) or fields.get("role") != "assistant":
            return fields
        sources = [fields.get(name) for name in _REASONING_FIELDS]
        if isinstance(parts := fields.get("content"), list):
            sources.append(list(filter(_is_reasoning_part, parts)))
            fields = fields | {"content": list(filterfalse(_is_reasoning_part, parts))}
        reasoning = fields.get("reasoning_content") or next(filter(None, map(_reasoning_text, sources)), None)
        return fields | {"reasoning_content": reasoning} if reasoning else fields

    @model_validator(mode="after")
    def _refuse_images_in_replies(self) -> Self:
        if self.role == "assistant" and any(images_in(self.content)):
            raise ValueError("An assistant's message cannot hold images")
        return self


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
        default=None, lt=2**63, validation_alias=AliasChoices(*BUDGET_ALIASES)
    )
    thinking_budget_tokens: int | None = Field(
        default=None, lt=2**63, description="The same, but a model that does not reason accepts it too"
    )
    reasoning_budget_message: str | None = Field(default=None, max_length=4096)
