"""The steps that every generation route takes, in order.

  1. `parse_request` reads the body, applies the sampler preset, checks limits and validates.
  2. `load_inline` and `registry.use` wait for the model, and hold it.
  3. `prepare_request` renders and tokenizes the prompts, and builds the engine's requests.
  4. `ChoiceGroup.submit` sends those, and `process_outputs` turns the engine's outputs into text.

The route then encodes that text for its protocol, as in `endpoints.openai.completions`.
"""

import logging
import time
from dataclasses import dataclass
from typing import Generic, TypeVar

from fastapi import Request

from backends.serving.language_model import ServedModel
from endpoints.generation.context import AppContext, app_context
from endpoints.generation.outputs import ChoiceGroup
from endpoints.generation.parameters import ChatParameters, CompletionParameters
from endpoints.generation.preparation import prepare_chat, prepare_completion
from endpoints.generation.validation import check_limits, reject_chat_fields, reject_unsupported
from endpoints.http.body import decode_object, read_body, validate
from endpoints.http.errors import ApiError
from endpoints.http.keys import redact_keys

logger = logging.getLogger(__name__)

Parameters = TypeVar("Parameters", bound=ChatParameters | CompletionParameters)


@dataclass(frozen=True)
class ParsedRequest(Generic[Parameters]):
    """Keeps only the size of the raw body, because a request may wait a long time for its model."""

    parameters: Parameters
    body_bytes: int
    received_s: float


async def parse_request(request: Request, kind: type[Parameters]) -> ParsedRequest[Parameters]:
    context = app_context(request)
    content = await read_body(request)
    parameters = await context.threads.run(len(content), _parse, context, content, kind)
    return ParsedRequest(parameters, len(content), time.monotonic())


def _parse(context: AppContext, content: bytes, kind: type[Parameters]) -> Parameters:
    options = context.options
    if kind is ChatParameters and options.log_chat_requests:
        logger.info("Chat request: %r", redact_keys(content.decode(errors="replace"), context.keys))
    fields = context.presets.apply(kind.translate_fields(decode_object(content, options.limits)))
    check_limits(fields, options.limits)
    reject_unsupported(fields)
    if kind is not ChatParameters:
        reject_chat_fields(fields)
    return validate(kind, fields)


async def prepare_request(
    context: AppContext, parsed: ParsedRequest[Parameters], model: ServedModel
) -> ChoiceGroup:
    if not model.plan.spec.has_lm_head:
        message = f"{model.id} has no lm_head, so it cannot generate text. Use it with /v1/embeddings."
        raise ApiError(message, param="model", code="unsupported_feature")
    parameters = parsed.parameters
    size_bytes = (parsed.body_bytes + len(parameters.negative_prompt or "")) * parameters.n
    run, shared = context.threads.run, (model, context.options.limits, context.grammar_checker)
    if isinstance(parameters, ChatParameters):
        may_have_grammar = bool(parameters.tools or parameters.functions or parameters.has_format)
        return await run(size_bytes, prepare_chat, parameters, *shared, may_block=may_have_grammar)
    return await run(size_bytes, prepare_completion, parameters, *shared, may_block=parameters.has_format)


def log_request(context: AppContext, group: ChoiceGroup, response_id: str) -> None:
    """`%r` escapes line breaks and terminal codes, so that a client's text cannot forge a log line."""
    options, keys = context.options, context.keys
    for choice in group.choices[:: group.choices_per_prompt]:
        prompt, engine_request = choice.prompt, choice.request
        if options.log_prompt:
            shown = prompt.ids if prompt.text is None else redact_keys(prompt.text, keys)
            logger.info("%s prompt: %r", response_id, shown)
        if options.log_generation_params:
            logger.info(
                "%s parameters: n=%d, max_tokens=%d, min_tokens=%d, stop=%r, %r",
                response_id,
                group.choices_per_prompt,
                engine_request.max_tokens,
                engine_request.min_tokens,
                [*(redact_keys(stop, keys) for stop in choice.stops), *sorted(engine_request.stop_token_ids)],
                engine_request.sampling,
            )
