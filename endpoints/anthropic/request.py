"""Translates a Messages request into the pipeline's request."""

from collections.abc import Mapping
from typing import Any

from endpoints.anthropic.conversation import Conversation
from endpoints.anthropic.schemas import MessagesBody, ThinkingConfig, Tool, ToolChange, ToolChoice
from endpoints.generation.images.content import images_in
from endpoints.generation.request import GenerationRequest
from endpoints.generation.tool_messages import ChatMessage
from endpoints.generation.validation import unsupported
from endpoints.http.errors import ApiError, quoted

_NAMES = {
    "reasoning.enabled": "thinking",
    "reasoning.max_tokens": "thinking.budget_tokens",
    "reasoning.effort": "output_config.effort",
    "tool_choice.function": "tool_choice",
}
# Each of these changes what the reply must be, so it cannot be left unused.
_UNSUPPORTED = {
    "compaction": "Ask for a summary in a message.",
    "logprobs": "Use /v1/chat/completions.",
}
# The client runs these tools, but it sends no schema because Claude was trained on them.
_TOOLS_WITHOUT_SCHEMAS = ("bash_", "text_editor_", "memory_", "computer_", "browser_")


def translate_request(body: MessagesBody, extras: Mapping[str, Any]) -> GenerationRequest:
    """`extras` holds the fields that `MessagesBody` does not define."""
    for name, remedy in _UNSUPPORTED.items():
        if extras.get(name):
            raise unsupported(name, extras[name], remedy)
    names = dict(_NAMES)
    fields = {
        "model": body.model,
        "stream": body.stream,
        # Zero only fills the cache. The pipeline generates one token, which the reply leaves out.
        "max_tokens": 1 if body.max_tokens == 0 else body.max_tokens,
        "stop": body.stop_sequences,
        **_message_fields(body, names),
        **_tool_fields(body, names),
    }
    if body.stop_sequences:
        names["stop"] = "stop_sequences"
    if output_format := body.output_config.format or body.output_format:
        param = "output_config.format" if body.output_config.format else "output_format"
        if fields.get("continue_final_message"):
            raise ApiError(f"{param} cannot be combined with a prefilled assistant message.", param=param)
        fields["response_format"] = {
            "type": "json_schema",
            "json_schema": {"schema": output_format.json_schema},
        }
        names |= {"response_format": param, "response_format.json_schema": f"{param}.schema"}
    given = {name: value for name, value in fields.items() if value is not None}
    reasoning = _reasoning(body.thinking) | {"effort": body.output_config.effort}
    return GenerationRequest({"reasoning": reasoning, **extras, **given}, names)


def _reasoning(thinking: ThinkingConfig | None) -> dict[str, Any]:
    """Thinking is off unless it is asked for. A budget of 0 stops models whose template has no switch."""
    if thinking is None:
        return {"enabled": False}
    if thinking.type == "disabled":
        return {"enabled": False, "max_tokens": 0}
    return {"enabled": True, "max_tokens": thinking.budget_tokens}


def _message_fields(body: MessagesBody, names: dict[str, str]) -> dict[str, Any]:
    """The reply continues a last message of the assistant, unless it is empty or has called a tool."""
    messages: list[ChatMessage] = []
    conversation = Conversation(body)
    for path, message in conversation.translate():
        names[ours := f"messages[{len(messages)}]"] = path
        for index, image in images_in(message["content"]):
            names[f"{ours}.content[{index}]"] = conversation.image_paths[image]
        messages.append(message)
    if messages and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]:
        if messages[-1]["content"]:
            return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
        messages.pop()
    if not messages:
        raise ApiError("messages has no content.", param="messages", code="invalid_value")
    return {"messages": messages}


def _tool_fields(body: MessagesBody, names: dict[str, str]) -> dict[str, Any]:
    """Server tools are left out, as gpuloom runs none. So are tools that only a server tool may call."""
    tools: list[dict[str, Any]] = []
    forced = body.tool_choice.name if body.tool_choice and body.tool_choice.type == "tool" else None
    for path, tool in _offered_tools(body):
        if tool.type.startswith(_TOOLS_WITHOUT_SCHEMAS):
            raise unsupported(f"{path}.type", tool.type, "Define the tool with a name and an input_schema.")
        if tool.type == "custom" and "direct" in tool.allowed_callers:
            ours = f"tools[{len(tools)}].function"
            names |= {ours: path, f"{ours}.parameters": f"{path}.input_schema"}
            function = {"name": tool.name, "description": tool.description, "strict": tool.strict}
            tools.append({"function": function | {"parameters": tool.input_schema}})
        elif tool.name == forced:
            message = f"tool_choice forces {quoted(forced)}, but gpuloom does not run server tools."
            raise ApiError(message, param="tool_choice", code="unsupported_parameter")
    return {"tools": tools, **(_choice_fields(body.tool_choice) if body.tool_choice else {})}


def _offered_tools(body: MessagesBody) -> list[tuple[str, Tool]]:
    """Returns each tool with its path, after the changes that the conversation makes."""
    added: dict[str, tuple[str, Tool]] = {}
    is_removed: dict[str, bool] = {}
    for index, message in enumerate(body.messages):
        for position, block in enumerate(message.content):
            if isinstance(block, ToolChange):
                if tool := block.tool.definition:
                    added[tool.name] = f"messages[{index}].content[{position}].tool.definition", tool
                is_removed[(tool or block.tool).name] = block.type == "tool_removal"
    listed = [(f"tools[{index}]", tool) for index, tool in enumerate(body.tools) if tool.name not in added]
    return [(path, tool) for path, tool in (*listed, *added.values()) if not is_removed.get(tool.name)]


def _choice_fields(choice: ToolChoice) -> dict[str, Any]:
    forced = {"type": "function", "function": {"name": choice.name}}
    return {
        "tool_choice": {"auto": "auto", "none": "none", "any": "required", "tool": forced}[choice.type],
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }
