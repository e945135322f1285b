"""The steps that every generation route takes, in order. `respond` takes them for any `Protocol`.

1. `_parse_request` reads the body, has the protocol translate it, applies the sampler preset, checks limits
   and validates.
2. `load_inline` and `ModelAccess.use` check that the key may use the model, wait for it, and hold it.
3. `_prepare_request` renders and tokenizes the prompts, loads their images, and builds the engine's requests.
4. `ModelAccess.submit` sends those, and `process_outputs` turns the engine's outputs into text and events.
5. The protocol encodes these, whole or as a stream.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from operator import methodcaller
from typing import Generic

from fastapi import Request, Response

from backends.serving.generation import Generation
from backends.serving.language_model import ServedModel
from endpoints.generation.access import ModelAccess
from endpoints.generation.context import AppContext, app_context
from endpoints.generation.images.loading import ImageLoader
from endpoints.generation.images.placement import ChatImages
from endpoints.generation.inline_loading import load_inline
from endpoints.generation.outputs import Choice, ChoiceGroup
from endpoints.generation.parameters import ChatParameters
from endpoints.generation.preparation import count_chat_tokens, prepare_chat, prepare_completion
from endpoints.generation.protocol import Parameters, Protocol
from endpoints.generation.reply_setup import may_check_grammar
from endpoints.generation.request import use_callers_names
from endpoints.generation.spellings import translate_spellings
from endpoints.generation.validation import (
    check_limits,
    reject_chat_fields,
    reject_completion_fields,
    reject_unsupported,
)
from endpoints.http.auth import caller_of
from endpoints.http.body import decode_object, read_body, validate
from endpoints.http.callers import RequestRecord, request_record
from endpoints.http.errors import ApiError, as_api_error
from endpoints.http.keys import redact_keys
from endpoints.http.responses import CancellableResponse, EventStream
from loaders.errors import GpuloomError

logger = logging.getLogger(__name__)

_OUTPUTS_PER_SLICE = 256
_BYTES_PER_IMAGE_TOKEN = 8  # About the length of a placeholder.
_BYTES_PER_LOGPROB = 8  # Encoding one logprob takes about as long as tokenizing this much text.

_take = methodcaller("take")


@dataclass(frozen=True)
class _ParsedRequest(Generic[Parameters]):
    """Keeps only the size of the raw body, because a request may wait a long time for its model."""

    parameters: Parameters
    names: Mapping[str, str]
    body_bytes: int
    received_s: float


async def respond(request: Request, protocol: Protocol[Parameters]) -> Response:
    """Answers a generation request. The work is cancelled if the client disconnects."""
    options = app_context(request).options
    request_record(request).admit()
    parsed = await _parse_request(request, protocol)
    stream = None
    parsed.parameters.stream = protocol.streams(parsed.parameters, options.allows_streams)
    if parsed.parameters.stream:
        stream = EventStream(options.sse_ping_interval_s, protocol.keep_alive, protocol.encode_error)
    return CancellableResponse(_answer(request, protocol, parsed, stream), stream)


async def respond_with_count(
    request: Request, protocol: Protocol[ChatParameters], encode: Callable[[int], bytes]
) -> Response:
    """Answers with the number of tokens in a request's prompt, which `encode` turns into a JSON body."""
    parsed = await _parse_request(request, protocol)
    return CancellableResponse(_count(request, parsed, encode))


async def _count(
    request: Request, parsed: _ParsedRequest[ChatParameters], encode: Callable[[int], bytes]
) -> bytes:
    context, parameters, caller = app_context(request), parsed.parameters, caller_of(request).identity
    with _errors_with(parsed.names), ImageLoader(context, caller) as loader:
        await load_inline(request, parameters.model)
        async with ModelAccess(request).use(parameters.model) as model:
            images = await loader.open(parameters.messages, model)
            size_bytes = _prompt_bytes(parsed, images)
            return encode(
                await context.threads.run(
                    size_bytes, count_chat_tokens, parameters, model, images, caller=caller
                )
            )


async def _parse_request(request: Request, protocol: Protocol[Parameters]) -> _ParsedRequest[Parameters]:
    context, caller = app_context(request), caller_of(request).identity
    content = await read_body(request)
    return await context.threads.run(
        len(content), _parse, context, content, protocol, caller=caller, may_grow=protocol.may_recall
    )


def _parse(context: AppContext, content: bytes, protocol: Protocol[Parameters]) -> _ParsedRequest[Parameters]:
    options, kind = context.options, protocol.kind
    is_chat = issubclass(kind, ChatParameters)
    if is_chat and options.log_chat_requests:
        logger.info("Chat request: %r", redact_keys(content.decode(errors="replace"), context.keys))
    translated = protocol.to_request(decode_object(content, options.limits))
    translated = translate_spellings(translated, is_chat=is_chat)
    size_bytes = len(content) + translated.recalled_bytes
    with _errors_with(translated.names):
        fields = context.presets.apply(translated.fields)
        check_limits(fields, options.limits)
        reject_unsupported(fields)
        if is_chat:
            reject_completion_fields(fields)
        else:
            reject_chat_fields(fields)
        return _ParsedRequest(validate(kind, fields), translated.names, size_bytes, time.monotonic())


@contextmanager
def _errors_with(names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        use_callers_names(error, names)
        raise


async def _answer(
    request: Request,
    protocol: Protocol[Parameters],
    parsed: _ParsedRequest[Parameters],
    stream: EventStream | None,
) -> bytes:
    try:
        with _errors_with(parsed.names), protocol.serving(parsed.parameters):
            group = await _generate(request, protocol, parsed, stream)
    except GpuloomError as error:
        if stream and protocol.reports_in_stream(as_api_error(error)):
            await stream.open()
        raise
    if stream:
        return protocol.encode_final_chunks(group)
    cost, caller = _encoding_cost_bytes(group.choices), caller_of(request).identity
    return await app_context(request).threads.run(cost, protocol.encode_response, group, caller=caller)


async def _generate(
    request: Request,
    protocol: Protocol[Parameters],
    parsed: _ParsedRequest[Parameters],
    stream: EventStream | None,
) -> ChoiceGroup:
    context, access, name = app_context(request), ModelAccess(request), parsed.parameters.model
    async with AsyncExitStack() as held:
        with stream.opening_to_ping() if stream else nullcontext():
            await load_inline(request, name)
            model = await held.enter_async_context(access.use(name))
        loader = held.enter_context(ImageLoader(context, access.identity))
        group = await _prepare_request(context, parsed, model, loader, access.identity)
        group.start(model.totals, parsed.received_s)
        generation = held.enter_context(access.submit(model, group.requests, parsed.parameters.cache_salt))
        held.callback(_charge_tokens, access.record, group)
        if stream:
            await stream.open()
        opening = protocol.start(parsed.parameters, model, group, generation)
        _log_request(context, group, protocol.id)
        if stream and opening:
            await stream.write(opening)
        await _process_outputs(context, protocol, group, generation, stream, access.identity)
    return group


def _charge_tokens(record: RequestRecord, group: ChoiceGroup) -> None:
    """A request that ends early is charged for the prompts that were processed, each of them once."""
    processed = {
        choice.index // group.choices_per_prompt: len(choice.prompt.ids)
        for choice in group.choices
        if choice.completion_tokens or choice.finish_reason
    }
    completion_tokens = sum(choice.completion_tokens for choice in group.choices)
    record.charge(prompt_tokens=sum(processed.values()), completion_tokens=completion_tokens)


async def _process_outputs(
    context: AppContext,
    protocol: Protocol[Parameters],
    group: ChoiceGroup,
    generation: Generation,
    stream: EventStream | None,
    caller: str,
) -> None:
    run, encode = context.threads.run, protocol.encode_chunks
    async for outputs in generation:
        # A slow reader's backlog is processed in slices, so that other streams run in between.
        for start in range(0, len(outputs), _OUTPUTS_PER_SLICE):
            if start:
                await asyncio.sleep(0)
            updated = group.process_outputs(outputs[start : start + _OUTPUTS_PER_SLICE], generation)
            if stream:
                cost = _encoding_cost_bytes(updated)
                if events := await run(cost, encode, map(_take, updated), caller=caller):
                    await stream.write(events)


def _encoding_cost_bytes(choices: list[Choice]) -> int:
    return _BYTES_PER_LOGPROB * sum(choice.pending_logprobs for choice in choices)


async def _prepare_request(
    context: AppContext,
    parsed: _ParsedRequest[Parameters],
    model: ServedModel,
    loader: ImageLoader,
    caller: str,
) -> ChoiceGroup:
    if not model.plan.spec.has_lm_head:
        message = f"{model.id} has no lm_head, so it cannot generate text. Use it with /v1/embeddings."
        raise ApiError(message, param="model", code="unsupported_feature")
    parameters = parsed.parameters
    images = await loader.open(parameters.messages, model) if isinstance(parameters, ChatParameters) else None
    size_bytes = (_prompt_bytes(parsed, images) + len(parameters.negative_prompt or "")) * parameters.n
    shared = (model, context.options.limits, context.grammar_checker.for_caller(caller))
    run, may_block = context.threads.run, may_check_grammar(parameters, model)
    if not isinstance(parameters, ChatParameters):
        return await run(
            size_bytes, prepare_completion, parameters, *shared, caller=caller, may_block=may_block
        )
    group = await run(
        size_bytes, prepare_chat, parameters, *shared, images, caller=caller, may_block=may_block
    )
    if images:
        await loader.attach(images, group)
    return group


def _prompt_bytes(parsed: _ParsedRequest[Parameters], images: ChatImages | None) -> int:
    """An image of a few bytes may take thousands of tokens."""
    return parsed.body_bytes + (_BYTES_PER_IMAGE_TOKEN * images.num_tokens if images else 0)


def _log_request(context: AppContext, group: ChoiceGroup, response_id: str) -> None:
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
