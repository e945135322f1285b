"""The body of `POST /v1/responses`.

Items and tools are unions in OpenAI's schema. Each is one model here, so that an error names a plain path.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from endpoints.generation.images.content import Detail
from endpoints.generation.parameters import Reasoning
from endpoints.http.body import Body, EmptyIsUnset
from endpoints.http.errors import ApiError

ITEM_TYPES = (
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "item_reference",
)
TOOL_TYPES = ("function", "custom", "namespace")


def missing(param: str) -> ApiError:
    return ApiError(f"{param} is required.", param=param, code="missing_required_parameter")


def _only_type_unless(known: tuple[str, ...], fields: object) -> object:
    """Other types use the same field names for other values, which must not fail validation."""
    if isinstance(fields, dict) and fields.get("type") not in (None, *known):
        return {"type": fields["type"]}
    return fields


class Part(Body):
    type: str = Field(examples=["input_text"])
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: Detail = "auto"


def _read_parts(value: object) -> object:
    return [{"type": "input_text", "text": value}] if isinstance(value, str) else value


Parts = Annotated[
    Annotated[list[Part], Field(fail_fast=True)] | None,
    BeforeValidator(_read_parts, json_schema_input_type=str | list[Part]),
]


class Item(Body):
    type: str | None = Field(default=None, examples=list(ITEM_TYPES))
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = None
    summary: Parts = None
    encrypted_content: str = ""
    call_id: str = ""
    name: str | None = None
    namespace: str = ""
    arguments: str = ""
    input: str = ""
    output: Parts = None

    @model_validator(mode="before")
    @classmethod
    def _skip_other_types(cls, fields: object) -> object:
        return _only_type_unless(ITEM_TYPES, fields)


class InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str | None = None


class NestedTool(Body):
    type: str = Field(examples=list(TOOL_TYPES))
    name: str | None = None
    description: str = ""
    parameters: dict[str, Any] = Field(default={})
    strict: bool = False
    format: InputFormat = InputFormat()
    allowed_callers: list[str] = Field(default=["direct"], fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _skip_other_types(cls, fields: object) -> object:
        return _only_type_unless(TOOL_TYPES, fields)


class Tool(NestedTool):
    tools: list[NestedTool] = Field(default=[], fail_fast=True, description="The tools of a namespace")


class ToolName(Body):
    type: str
    name: str | None = None
    namespace: str = ""


class ToolChoice(ToolName):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolName] = Field(default=[], fail_fast=True, description="For the type `allowed_tools`")


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")


class Text(Body):
    format: Annotated[TextFormat | None, EmptyIsUnset] = None
    verbosity: str | None = None


def _read_input(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _read_tool_choice(value: object) -> object:
    return {"type": value} if isinstance(value, str) else value


class ResponsesBody(Body):
    """Samplers and `chat_template_kwargs` are accepted too, as in a chat completion."""

    model_config = ConfigDict(
        json_schema_extra={"anyOf": [{"required": ["input"]}, {"required": ["previous_response_id"]}]}
    )

    model: str | None = Field(default=None, max_length=1024)
    input: Annotated[list[Item], BeforeValidator(_read_input, json_schema_input_type=str | list[Item])] = (
        Field(default=[], fail_fast=True, examples=["Hello"])
    )
    instructions: str | None = None
    previous_response_id: Annotated[str | None, EmptyIsUnset] = None
    store: bool = True
    stream: bool = False
    include: list[str] = Field(default=[], fail_fast=True)
    metadata: dict[str, str] = Field(default={})

    tools: list[Tool] = Field(default=[], fail_fast=True)
    tool_choice: Annotated[
        ToolChoice | None,
        BeforeValidator(
            _read_tool_choice, json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice
        ),
    ] = None
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = None
    top_p: float | None = None

    # These are hints, and have no effect. They are declared so that they are not passed on as samplers are.
    truncation: Literal["auto", "disabled"] = "disabled"
    service_tier: str | None = None
    stream_options: dict[str, Any] | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None
