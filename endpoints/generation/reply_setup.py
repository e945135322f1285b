"""Decides how a chat reply is parsed, and which grammar and reasoning budget apply to it."""

from dataclasses import replace
from typing import NamedTuple

from backends.protocol.requests import ReasoningSpec
from backends.serving.language_model import ServedModel
from backends.structured_output.grammar_check import GrammarChecker
from endpoints.generation.constraints import GrammarSource, client_format, format_as_lark
from endpoints.generation.images.content import as_text
from endpoints.generation.parameters import ChatParameters, GenerationParameters
from endpoints.generation.parsers.channels import Channels
from endpoints.generation.parsers.lark import Lark, nested
from endpoints.generation.parsers.output_parser import ParserConfig
from endpoints.generation.parsers.registry import detect_tool_format
from endpoints.generation.parsers.reply_formats import REPLY_FORMATS
from endpoints.generation.tokens import check_vocabulary
from endpoints.generation.tools import (
    ToolSelection,
    build_call_rule,
    build_tool_grammar,
    may_enforce_tools,
    needs_grammar,
    restrict_to_grammar,
)
from endpoints.http.errors import ApiError


class ReplySetup(NamedTuple):
    parser_config: ParserConfig | None  # None if the whole reply is content.
    grammar: GrammarSource | None  # It replaces the client's output format.
    reasoning: ReasoningSpec | None  # The reasoning that may come before the grammar applies.


def may_check_grammar(parameters: GenerationParameters, model: ServedModel) -> bool:
    """Whether preparing a request can wait for a grammar checker. It is quick enough for the event loop."""
    if parameters.has_format or not isinstance(parameters, ChatParameters):
        return parameters.has_format
    if REPLY_FORMATS[model.text.output_format].channels and _budget_tokens(parameters, model) is not None:
        return True
    return may_enforce_tools(parameters)


def set_up_reply(
    parameters: ChatParameters,
    model: ServedModel,
    selection: ToolSelection | None,
    prompt_text: str,
    checker: GrammarChecker,
) -> ReplySetup:
    output_format = model.text.output_format
    reasoning = _reasoning_spec(parameters, model, prompt_text)
    if not (reasoning or selection or output_format):
        return ReplySetup(None, None, None)
    has_format = client_format(parameters) is not None
    config = ParserConfig(
        reasoning, output_format=output_format, is_constrained=has_format, streams=parameters.stream
    )
    if selection:
        config = _with_tools(config, selection, model)
    reply_format = REPLY_FORMATS[output_format]
    if channels := reply_format.channels:
        return _set_up_channels(channels, config, parameters, model, selection, prompt_text, checker)
    grammar = _tool_grammar(config, parameters, model, selection, checker)
    if reply_format.reopens_reasoning and reasoning:
        config = replace(config, markup=(reasoning.start,))
    if reply_format.answer_tags and (source := grammar or client_format(parameters)):
        lark = Lark(model.text.tokenizer)
        answer = lark.rule(nested(grammar.grammar) if grammar else format_as_lark(parameters, checker))
        start, end = map(lark.marker, reply_format.answer_tags)
        grammar = GrammarSource(source.param, lark.finish(f"{start}? {answer} {end}?"))
    return ReplySetup(config, grammar, reasoning)


def _with_tools(config: ParserConfig, selection: ToolSelection, model: ServedModel) -> ParserConfig:
    """With a grammar, calls are parsed only where it allows them: after the reasoning and an opener."""
    tool_format = detect_tool_format(model.text, model.settings.tool_format).tool_format
    has_format = config.is_constrained
    if is_constrained := needs_grammar(selection, has_format):
        tool_format = restrict_to_grammar(tool_format, selection, has_format)
    return replace(
        config,
        tool_format=tool_format,
        signatures=selection.signatures,
        calls_in_reasoning=model.settings.tool_calls_in_reasoning and not is_constrained,
        allows_parallel_calls=selection.allows_parallel_calls,
        is_legacy=selection.is_legacy,
        is_constrained=is_constrained,
    )


def _tool_grammar(
    config: ParserConfig,
    parameters: ChatParameters,
    model: ServedModel,
    selection: ToolSelection | None,
    checker: GrammarChecker,
) -> GrammarSource | None:
    if not (selection and config.tool_format and config.is_constrained):
        return None
    answer_rule = format_as_lark(parameters, checker)
    grammar = build_tool_grammar(selection, config.tool_format, model.text.tokenizer, answer_rule)
    return GrammarSource(selection.param, grammar)


def _set_up_channels(
    channels: Channels,
    config: ParserConfig,
    parameters: ChatParameters,
    model: ServedModel,
    selection: ToolSelection | None,
    prompt_text: str,
    checker: GrammarChecker,
) -> ReplySetup:
    """A budget needs the grammar too, or the model could open another message of reasoning."""
    opened = channels.open_message(prompt_text)
    config = replace(config, markup=channels.markup, prefilled=opened.text)
    reasoning = None if opened.kind == "answer" else config.reasoning
    if not config.is_constrained and (reasoning is None or reasoning.budget_tokens is None):
        return ReplySetup(config, None, reasoning)

    source = selection if selection and config.is_constrained else client_format(parameters)
    param = source.param if source else "reasoning_budget_tokens"
    if opened.kind == "header or call":
        message = f"{param} cannot be enforced after a prefix that ends inside a header or a call."
        raise ApiError(message, param="response_prefix")
    lark, call = Lark(model.text.tokenizer), ""
    if selection and config.tool_format == channels.tool_format:
        call = build_call_rule(lark, selection, channels.call_rule)
        answer = None if selection.must_call else format_as_lark(parameters, checker)
    elif calls_in_text := _tool_grammar(config, parameters, model, selection, checker):
        answer = nested(calls_in_text.grammar)
    else:
        answer = format_as_lark(parameters, checker)
    if is_in_message := bool(opened.kind) and reasoning is None:
        config = replace(
            config, prefilled=channels.preamble_header if answer is None else channels.answer_header
        )
    grammar = channels.build_grammar(lark, call, answer, is_in_message=is_in_message)
    return ReplySetup(replace(config, is_constrained=True), GrammarSource(param, grammar), reasoning)


def _reasoning_spec(parameters: ChatParameters, model: ServedModel, prompt_text: str) -> ReasoningSpec | None:
    """Returns the reasoning tags and budget of a request, or None if reasoning is off for the model."""
    settings = model.settings
    message = parameters.reasoning_budget_message
    if not (model.text.output_format if settings.reasoning is None else settings.reasoning):
        requested = _requested_budgets(parameters)
        requested.pop("thinking_budget_tokens", None)
        if parameters.reasoning.enabled is not None:  # Such clients send a budget to every model.
            requested.pop("reasoning.max_tokens", None)
        if param := next(iter(requested), None):
            raise ApiError(
                f"{param} needs `reasoning: true` in the config of {model.id}.",
                param=param,
                code="unsupported_parameter",
            )
        return None

    reply_format = REPLY_FORMATS[model.text.output_format]
    if channels := reply_format.channels:
        start, end = channels.reasoning_tags
        is_open = channels.open_message(prompt_text).kind == "reasoning"
    else:
        start, end = reply_format.reasoning_tags
        start, end = settings.reasoning_start_token or start, settings.reasoning_end_token or end
        is_open = settings.start_in_reasoning == "always"
        if settings.start_in_reasoning == "auto":
            is_open = _ends_in_reasoning(prompt_text, parameters, start, end)
    if (budget_tokens := _budget_tokens(parameters, model)) is None:
        return ReasoningSpec(start, end, is_open)
    closing = (settings.reasoning_budget_message if message is None else message) + end
    closing_ids = model.text.tokenizer.encode_raw(closing)
    check_vocabulary(closing_ids, model, "reasoning_budget_message")
    return ReasoningSpec(start, end, is_open, budget_tokens, closing_ids)


def _requested_budgets(parameters: ChatParameters) -> dict[str, int]:
    budgets = {
        "reasoning_budget_tokens": parameters.reasoning_budget_tokens,
        "reasoning.max_tokens": parameters.reasoning.max_tokens,
        "thinking_budget_tokens": parameters.thinking_budget_tokens,
    }
    return {param: tokens for param, tokens in budgets.items() if tokens is not None and tokens >= 0}


def _budget_tokens(parameters: ChatParameters, model: ServedModel) -> int | None:
    return next(iter(_requested_budgets(parameters).values()), model.settings.reasoning_budget_tokens)


def _ends_in_reasoning(text: str, parameters: ChatParameters, start: str, end: str) -> bool:
    """Only a tag in the assistant's current turn counts, since a user's message may mention one."""
    begun = parameters.response_prefix
    if parameters.continue_final_message:
        begun = as_text(parameters.messages[-1].content or "") + begun
    opened_at = text.rfind(start)
    if opened_at < 0 or end in (inside := text[opened_at + len(start) :].strip()):
        return False
    return begun.rstrip().endswith(inside)
