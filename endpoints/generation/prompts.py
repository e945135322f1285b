"""Turns a completion's prompts, or a chat's messages, into token ids."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from backends.serving.language_model import ServedModel
from endpoints.generation.client_text import ClientText
from endpoints.generation.history import arrange_roles, place_reasoning
from endpoints.generation.images.content import Content, as_text
from endpoints.generation.images.placement import ChatImages
from endpoints.generation.parameters import ChatParameters, CompletionParameters, Message, ToolCall
from endpoints.generation.parsers.registry import detect_tool_format
from endpoints.generation.parsers.reply_formats import REPLY_FORMATS
from endpoints.generation.template_variables import requested_variables, template_variables
from endpoints.generation.tokens import (
    check_length,
    check_vocabulary,
    context_length_error,
    encode_within_context,
    length_limit,
)
from endpoints.generation.tool_messages import (
    calls_as_metadata,
    inline_calls,
    inline_tools,
    normalize_tool_messages,
)
from endpoints.generation.tools import ToolSelection
from endpoints.http.errors import ApiError
from loaders.tokenization.chat_template import (
    MAX_CHARACTERS,
    ChatTemplate,
    ChatTemplateError,
    PromptTooLongError,
)

_MAX_CHARACTERS_PER_TOKEN = 32  # Real text has about 4, so a prompt with more than this cannot fit.


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    text: str | None  # None if the client sent token ids, or a suffix.
    starts_new_text: bool = False  # The output starts a new text, rather than continuing the prompt.
    template_stops: tuple[str, ...] = ()  # Stop strings that the chat template declares.
    stop_ids: frozenset[int] = frozenset()  # End tokens besides the model's own.


def completion_prompts(parameters: CompletionParameters, model: ServedModel) -> Iterator[Prompt]:
    make_prompt = _infilling_prompts(parameters, model) if parameters.suffix else None
    tokenizer = model.text.tokenizer
    for given in parameters.prompts:
        if make_prompt:
            prompt = make_prompt(given)
        elif isinstance(given, str):
            ids = encode_within_context(given, model, parameters.add_bos_token, "prompt")
            # As in OpenAI's API, an empty prompt starts a new document.
            openers = [token_id for token_id in (tokenizer.bos_id, tokenizer.eos_id) if token_id is not None]
            prompt = Prompt(ids or openers[:1], given)
        else:
            prompt = Prompt(given, None)
        _check_fit(prompt.ids, model, "prompt", needs_output=parameters.max_tokens != 0)
        yield prompt


def _infilling_prompts(
    parameters: CompletionParameters, model: ServedModel
) -> Callable[[str | list[int]], Prompt]:
    """Returns a function that makes the prompt for the text between a prefix and the request's suffix."""
    infilling = model.text.infilling
    if infilling is None:
        message = f"suffix needs a model with fill-in-the-middle tokens, and {model.id} has none."
        raise ApiError(message, param="suffix", code="unsupported_parameter")
    if parameters.echo:
        raise ApiError("echo cannot go with suffix. Send one.", param="echo")

    def encode(text: str, param: str = "suffix") -> list[int]:
        return encode_within_context(ClientText(model, param).escape(text), model, False, param)

    suffix = infilling.encode_suffix(parameters.suffix, encode)

    def make_prompt(given: str | list[int]) -> Prompt:
        prefix = encode(given, "prompt") if isinstance(given, str) else given
        ids = model.text.tokenizer.with_bos(infilling.prompt(prefix, suffix), parameters.add_bos_token)
        return Prompt(ids, None, stop_ids=infilling.end_ids)

    return make_prompt


def chat_prompt(
    parameters: ChatParameters,
    model: ServedModel,
    selection: ToolSelection | None,
    images: ChatImages | None,
    *,
    must_fit: bool = True,
) -> Prompt:
    """Without `must_fit`, the prompt may overflow the context, so that a client can learn by how much."""
    text, template = render_chat(parameters, model, selection, images)
    add_bos, control_tokens = False if template.from_model else None, model.text.control_tokens
    if must_fit:
        ids = encode_within_context(expand_images(text, images, model), model, add_bos, "messages")
        _check_fit(ids, model, "messages", needs_output=True)
    else:
        check_length(len(text), "characters", model, "messages")
        ids = control_tokens.encode(expand_images(text, images, model), add_bos=add_bos)
    starts_new_text = not (parameters.continue_final_message or parameters.response_prefix)
    return Prompt(ids, control_tokens.unescape(text), starts_new_text, template.stop_strings)


def expand_images(text: str, images: ChatImages | None, model: ServedModel, param: str = "messages") -> str:
    if images is None:
        return text
    if images.num_tokens > length_limit(model):
        raise context_length_error(images.num_tokens, model, param, is_exact=False)
    return images.expand(text, param)


def render_chat(
    parameters: ChatParameters,
    model: ServedModel,
    selection: ToolSelection | None,
    images: ChatImages | None,
    param: str = "messages",
) -> tuple[str, ChatTemplate]:
    """Returns the prompt, with the client's text escaped, and the template that wrote it."""
    template = model.text.template
    if template is None:
        raise ApiError(
            f"{model.id} has no chat template. Use /v1/completions, or set prompt_template in config.yml: "
            "vicuna, llama2, chatml and alpaca are built in.",
            param=param,
            code="no_chat_template",
        )
    continues = parameters.continue_final_message
    if continues and parameters.add_generation_prompt:
        raise ApiError(
            "continue_final_message needs add_generation_prompt to be false.", param="continue_final_message"
        )
    client_text = ClientText(model, param)
    template, messages, tool_variables = _template_inputs(
        parameters, template, model, selection, client_text, images.mark if images else as_text
    )
    if images:
        messages = images.to_parts(messages, template, param)
    requested = client_text.escape_variables(requested_variables(parameters))
    variables = template_variables(requested, template, model.text, tool_variables)
    render = template.render_continuation if continues else template.render
    variables["add_generation_prompt"] = parameters.add_generation_prompt
    try:
        text = render(messages, variables, max(MAX_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN * model.max_seq_len))
    except PromptTooLongError:
        raise context_length_error(model.max_seq_len, model, param, is_exact=False) from None
    except ChatTemplateError as error:
        raise ApiError(model.text.control_tokens.unescape(str(error)), param=param) from error
    if channels := REPLY_FORMATS[model.text.output_format].channels:
        text += channels.header_for_prefix(text, parameters.response_prefix)
    return text + client_text.escape_response_prefix(parameters.response_prefix), template


def _template_inputs(
    parameters: ChatParameters,
    template: ChatTemplate,
    model: ServedModel,
    selection: ToolSelection | None,
    client_text: ClientText,
    to_text: Callable[[Content], str],
) -> tuple[ChatTemplate, list[dict[str, Any]], dict[str, Any]]:
    """Returns the template to use, the messages in the form that it takes, and its tool variables."""
    tool_format, lists_tools, writes_calls, tool_variables = None, False, False, {}
    if selection or any(turn.tool_calls or turn.function_call for turn in parameters.messages):
        tool_format, lists_tools, writes_calls = detect_tool_format(model.text, model.settings.tool_format)
    if lists_tools or writes_calls:
        template = model.text.tool_template or template
    messages = _plain_messages(parameters, template, to_text)
    if tool_format:
        messages = normalize_tool_messages(messages, tool_format)
    # Escaping comes after the ids are hashed, and before gpuloom writes any markers of its own.
    messages = [client_text.escape_message(message) for message in messages]
    if tool_format:
        tools = client_text.escape(selection.describe()) if selection else []
        if not writes_calls:
            messages = inline_calls(messages, tool_format)
        if selection and not lists_tools:
            messages = inline_tools(messages, tools, tool_format, must_call=selection.must_call)
        elif tools or template is model.text.tool_template:
            tool_variables["tools"] = list(map(tool_format.adapt_tool, tools))
    messages = arrange_roles(messages, model.text.role_rules[template])
    if writes_calls and model.text.tool_sample.uses_metadata:
        messages = calls_as_metadata(messages)
    return template, place_reasoning(messages, model.text.output_format, template), tool_variables


def _plain_messages(
    parameters: ChatParameters, template: ChatTemplate, to_text: Callable[[Content], str]
) -> list[dict[str, Any]]:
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
        messages.append(stated | {"role": role, "content": to_text(message.content or "")})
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
