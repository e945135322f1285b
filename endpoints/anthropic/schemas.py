"""The request body of Anthropic's Messages API. Anthropic often adds types of block, so any type is valid."""

from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, GetPydanticSchema, PlainValidator

from endpoints.http.body import Body


class Block(Body):
    type: str


def _content_of(kinds: Mapping[str, type[Block]]) -> GetPydanticSchema:
    """Validates a list of blocks by their types, where a string stands for one block of text.

    A union would do the same, but it would put the names of its members into the path of an error.
    """

    def read_block(block: object) -> Block:
        name = block.get("type") if isinstance(block, dict) else None
        return kinds.get(name if isinstance(name, str) else "", Block).model_validate(block)

    def as_blocks(content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    any_block: Any = reduce(or_, [*kinds.values(), Block])
    content = Annotated[
        list[Annotated[Block, PlainValidator(read_block)]],
        Field(fail_fast=True),
        BeforeValidator(as_blocks, json_schema_input_type=str | list[any_block]),
    ]
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(content))


class Text(Block):
    type: Literal["text"]
    text: str


TextContent = Annotated[list[Block], _content_of({"text": Text})]


class ImageData(Body):
    type: str = Field(examples=["base64", "url"])
    data: str = ""
    url: str = ""


class Image(Block):
    type: Literal["image"]
    source: ImageData


class DocumentSource(Body):
    type: str
    data: str = ""
    content: Annotated[list[Block], _content_of({"text": Text, "image": Image})] = Field(default=[])


class Document(Block):
    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""


class SearchResult(Block):
    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: TextContent


class ToolReference(Block):
    type: Literal["tool_reference"]
    tool_name: str


_READABLE: Mapping[str, type[Block]] = {
    "text": Text,
    "image": Image,
    "document": Document,
    "search_result": SearchResult,
    "tool_reference": ToolReference,
}


class ToolResult(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Block], _content_of(_READABLE)] = Field(default=[])
    is_error: bool = False
    status: str = "completed"


class ToolUse(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field(default={})


class Thinking(Block):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class Compaction(Block):
    type: Literal["compaction"]
    content: str = ""


class Tool(Body):
    type: str = "custom"
    name: str = ""  # A set of tools has none.
    description: str = ""
    input_schema: dict[str, Any] = Field(default={})
    strict: bool = False
    allowed_callers: list[str] = Field(default=["direct"], fail_fast=True)


class ChangedTool(Body):
    name: str = ""
    definition: Tool | None = None


class ToolChange(Block):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


_ALL: Mapping[str, type[Block]] = {
    **_READABLE,
    "tool_result": ToolResult,
    "tool_use": ToolUse,
    "thinking": Thinking,
    "compaction": Compaction,
    "tool_addition": ToolChange,
    "tool_removal": ToolChange,
}


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], _content_of(_ALL)] = Field(default=[])
    clear_at: Literal["never", "next_user_message"] = "never"


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    type: str = Field(examples=["enabled", "adaptive", "disabled"])
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(validation_alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(Body):
    """Also takes the samplers of a chat completion, and `chat_template_kwargs`."""

    model: str | None = None
    messages: list[Message] = Field(
        min_length=1, fail_fast=True, examples=[[{"role": "user", "content": "Hello"}]]
    )
    system: TextContent = Field(default=[])
    max_tokens: int | None = Field(default=None, ge=0)
    stream: bool = False
    stop_sequences: list[str] | None = Field(default=None, fail_fast=True)
    tools: list[Tool] = Field(default=[], fail_fast=True)
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(default=None, description="The old output_config.format")
    service_tier: str | None = Field(default=None, description="Unused")
