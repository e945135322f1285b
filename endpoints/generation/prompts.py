"""Turns a completion's prompts, or a chat's messages, into token ids."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from backends.serving.language_model import ServedModel
from endpoints.generation.history import arrange_roles, place_reasoning
from endpoints.generation.parameters import ChatParameters, CompletionParameters, Message, ToolCall
from endpoints.generation.parsers import harmony
from endpoints.generation.parsers.registry import detect_tool_format
from endpoints.generation.template_variables import template_variables
from endpoints.generation.tokens import (
    check_length,
    check_vocabulary,
    context_length_error,
    encode_within_context,
)
from endpoints.generation.tool_messages import inline_tool_messages, normalize_tool_messages
from endpoints.generation.tools import ToolSelection
from endpoints.http.errors import ApiError
from loaders.tokenization.chat_template import ChatTemplate, ChatTemplateError


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    text: str | None  # None if the client sent token ids.
    starts_new_text: bool = False  # The output starts a new text, rather than continuing the prompt.
    template_stops: tuple[str, ...] = ()  # Stop strings that the chat template declares.


def completion_prompts(parameters: CompletionParameters, model: ServedModel) -> Iterator[Prompt]:
    tokenizer = model.text.tokenizer
    for given in parameters.prompts:
        if isinstance(given, str):
            ids = encode_within_context(given, model, parameters.add_bos_token, "prompt")
            # As in OpenAI's API, an empty prompt starts a new document.
            openers = [token_id for token_id in (tokenizer.bos_id, tokenizer.eos_id) if token_id is not None]
            prompt = Prompt(ids or openers[:1], given)
        else:
            prompt = Prompt(given, None)
        _check_fit(prompt.ids, model, "prompt", needs_output=parameters.max_tokens != 0)
        yield prompt


def chat_prompt(
    parameters: ChatParameters, model: ServedModel, selection: ToolSelection | None, *, must_fit: bool = True
) -> Prompt:
    """Without `must_fit`, the prompt may overflow the context, so that a client can learn by how much."""
    template = model.text.template
    if template is None:
        raise ApiError(
            f"{model.id} has no chat template. Use /v1/completions, or set prompt_template in config.yml: "
            "vicuna, llama2, chatml and alpaca are built in.",
            param="messages",
            code="no_chat_template",
        )
    continues = parameters.continue_final_message
    if continues and parameters.add_generation_prompt:
        raise ApiError(
            "continue_final_message needs add_generation_prompt to be false.", param="continue_final_message"
        )
    template, messages, tool_variables = template_inputs(parameters, template, model, selection)
    variables = template_variables(parameters, template, model.text, tool_variables)
    render = template.render_continuation if continues else template.render
    try:
        text = render(messages, variables)
    except ChatTemplateError as error:
        raise ApiError(str(error), param="messages") from error
    if model.text.output_format == "harmony":
        text += harmony.header_for_prefix(text, parameters.response_prefix)
    text += parameters.response_prefix
    add_bos = False if template.from_model else None
    if must_fit:
        ids = encode_within_context(text, model, add_bos, "messages")
        _check_fit(ids, model, "messages", needs_output=True)
    else:
        check_length(len(text), "characters", model, "messages")
        ids = model.text.tokenizer.encode(text, add_bos=add_bos)
    starts_new_text = not (continues or parameters.response_prefix)
    return Prompt(ids, text, starts_new_text, template.stop_strings)


def template_inputs(
    parameters: ChatParameters, template: ChatTemplate, model: ServedModel, selection: ToolSelection | None
) -> tuple[ChatTemplate, list[dict[str, Any]], dict[str, Any]]:
    """Returns the template to use, the messages in the form that it takes, and its tool variables."""
    tool_variables: dict[str, Any] = {}
    if selection is None and not any(turn.tool_calls or turn.function_call for turn in parameters.messages):
        messages = _plain_messages(parameters, template)
    else:
        tool_format, is_native = detect_tool_format(model.text, model.settings.tool_format)
        if is_native:
            template = model.text.tool_template or template
        messages = normalize_tool_messages(_plain_messages(parameters, template), tool_format)
        if not is_native:
            messages = inline_tool_messages(messages, selection, tool_format)
        elif selection or template is model.text.tool_template:
            tool_variables["tools"] = selection.describe() if selection else []
    messages = arrange_roles(messages, model.text.role_rules[template])
    return template, place_reasoning(messages, model.text.output_format, template), tool_variables


def _plain_messages(parameters: ChatParameters, template: ChatTemplate) -> list[dict[str, Any]]:
    knows_developer = "'developer'" in template.source or '"developer"' in template.source
    messages = []
    for index, message in enumerate(parameters.messages):
        if message.content is None and message.role not in ("assistant", "function"):
            param = f"messages[{index}].content"
            raise ApiError(f"{param} is required.", param=param, code="missing_required_parameter")
        role = "system" if message.role == "developer" and not knows_developer else message.role
        stated = {name: value for name, value in vars(message).items() if value is not None}
        if "tool_calls" in stated or "function_call" in stated:
            stated.pop("tool_calls", None)
            stated.pop("function_call", None)
            stated |= _template_tool_calls(message, index)
        messages.append(stated | {"role": role, "content": message.content or ""})
    return messages


def _template_tool_calls(message: Message, index: int) -> dict[str, Any]:
    """An empty list is left out, because templates take any `tool_calls` key for a turn with calls."""
    calls = message.tool_calls or (
        [ToolCall(function=message.function_call)] if message.function_call else []
    )
    if calls and message.role != "assistant":
        param = f"messages[{index}].role"
        raise ApiError(f"{param} is {message.role!r}, but only the assistant calls tools.", param=param)
    listed = [{"id": call.id, "type": call.type, "function": dict(call.function)} for call in calls]
    return {"tool_calls": listed} if listed else {}


def _check_fit(ids: list[int], model: ServedModel, param: str, *, needs_output: bool) -> None:
    if not ids:
        raise ApiError(f"{param} makes a prompt of no tokens.", param=param, code="invalid_value")
    if len(ids) + needs_output > model.max_seq_len:
        raise context_length_error(len(ids), model, param)
    check_vocabulary(ids, model, param)
