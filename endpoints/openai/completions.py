"""The chat and text completion routes. `_generate` shows a request's whole path through the API process."""

import asyncio
from operator import methodcaller

from fastapi import APIRouter, Request, Response

from endpoints.generation.context import app_context
from endpoints.generation.inline_loading import load_inline
from endpoints.generation.outputs import Choice
from endpoints.generation.parameters import ChatParameters, CompletionParameters
from endpoints.generation.pipeline import (
    Parameters,
    ParsedRequest,
    log_request,
    parse_request,
    prepare_request,
)
from endpoints.http.body import describe_body
from endpoints.http.responses import CancellableResponse, EventStream
from endpoints.openai.encoders import ChatEncoder, CompletionEncoder, ResponseEncoder

router = APIRouter()

_OUTPUTS_PER_SLICE = 256
_BYTES_PER_LOGPROB = 8  # Encoding one logprob takes about as long as tokenizing this much text.

_take = methodcaller("take")


@router.post("/v1/chat/completions", openapi_extra=describe_body(ChatParameters))
async def create_chat_completion(request: Request) -> Response:
    """Answers a conversation, in one response or as server-sent events."""
    return await _respond(request, ChatParameters, ChatEncoder)


@router.post("/v1/completions", openapi_extra=describe_body(CompletionParameters))
async def create_completion(request: Request) -> Response:
    """Continues one prompt or several, in one response or as server-sent events."""
    return await _respond(request, CompletionParameters, CompletionEncoder)


async def _respond(request: Request, kind: type[Parameters], encoder_kind: type[ResponseEncoder]) -> Response:
    options = app_context(request).options
    parsed = await parse_request(request, kind)
    streams = parsed.parameters.stream and options.allows_streams
    stream = EventStream(options.sse_ping_interval_s) if streams else None
    return CancellableResponse(_generate(request, parsed, encoder_kind, stream), stream)


async def _generate(
    request: Request,
    parsed: ParsedRequest[Parameters],
    encoder_kind: type[ResponseEncoder],
    stream: EventStream | None,
) -> bytes:
    context, parameters = app_context(request), parsed.parameters
    run, include_usage = context.threads.run, parameters.stream_options.include_usage
    await load_inline(request, parameters.model)
    async with context.registry.use(parameters.model) as model:
        group = await prepare_request(context, parsed, model)
        encoder = encoder_kind(model.id, model.text.tokenizer, include_usage=include_usage)
        log_request(context, group, encoder.id)
        with group.submit(model, parsed.received_s) as generation:
            if stream:
                await stream.open()
            async for outputs in generation:
                # A slow reader's backlog is processed in slices, so that other streams run in between.
                for start in range(0, len(outputs), _OUTPUTS_PER_SLICE):
                    if start:
                        await asyncio.sleep(0)
                    updated = group.process_outputs(outputs[start : start + _OUTPUTS_PER_SLICE], generation)
                    if stream:
                        cost = _encoding_cost_bytes(updated)
                        if events := await run(cost, encoder.encode_chunks, map(_take, updated)):
                            await stream.write(events)
    if stream:
        return encoder.encode_final_chunks(group.usage())
    cost = _encoding_cost_bytes(group.choices)
    return await run(cost, encoder.encode_response, map(_take, group.choices), group.usage())


def _encoding_cost_bytes(choices: list[Choice]) -> int:
    return _BYTES_PER_LOGPROB * sum(choice.pending_logprobs for choice in choices)
