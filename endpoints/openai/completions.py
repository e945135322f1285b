"""The two routes that generate text."""

import asyncio
from collections.abc import Callable
from functools import partial
from operator import methodcaller

from fastapi import APIRouter, Request, Response

from backends.serving.generation import Generation
from backends.serving.language_model import ServedModel
from endpoints.generation.outputs import Choice, Job
from endpoints.generation.parameters import ChatParameters, CompletionParameters
from endpoints.generation.pipeline import Parameters, log_job, prepared_job, receive
from endpoints.generation.preparation import prepare_chat, prepare_completion
from endpoints.http.body import describe_body
from endpoints.http.context import HttpOptions
from endpoints.http.responses import AttendedResponse, EventStream
from endpoints.http.thread_pools import Offload
from endpoints.openai.encoders import ChatReply, CompletionReply, Reply
from loaders.settings.limits import LimitSettings

router = APIRouter()

_OUTPUTS_PER_TURN = 256
_BYTES_PER_SCORE = 8  # a logprob takes as long to write as this much text takes to tokenize

_take = methodcaller("take")


@router.post("/v1/chat/completions", openapi_extra=describe_body(ChatParameters))
async def create_chat_completion(request: Request) -> Response:
    """Answer a conversation, whole or as server-sent events."""
    return await _respond(request, ChatParameters, prepare_chat, ChatReply)


@router.post("/v1/completions", openapi_extra=describe_body(CompletionParameters))
async def create_completion(request: Request) -> Response:
    """Continue one prompt or several, whole or as server-sent events."""
    return await _respond(request, CompletionParameters, prepare_completion, CompletionReply)


async def _respond(
    request: Request,
    parameters_kind: type[Parameters],
    prepare: Callable[[Parameters, ServedModel, LimitSettings], Job],
    reply_kind: type[Reply],
) -> Response:
    options: HttpOptions = request.app.state.options
    offload: Offload = request.app.state.offload
    received = await receive(request, parameters_kind)
    streams = received.parameters.stream and options.allows_streams
    include_usage = received.parameters.stream_options.include_usage

    async def produce(stream: EventStream) -> bytes:
        async with prepared_job(request, received, prepare) as (job, model):
            reply = reply_kind(model.id, model.text.tokenizer, include_usage=include_usage)
            log_job(request, job, reply.id)
            with job.submit(model, received.at_s) as generation:
                if streams:
                    await stream.open()
                await _follow(generation, job, reply, stream, offload)
        if stream.is_open:
            return reply.closing_chunks(job.usage())
        return await offload.run(
            lambda: reply.whole(map(_take, job.choices), job.usage()), _writing_cost_bytes(job.choices)
        )

    return AttendedResponse(produce, options.sse_ping_interval_s if streams else 0)


async def _follow(
    generation: Generation, job: Job, reply: Reply, stream: EventStream, offload: Offload
) -> None:
    """A slow reader's backlog is worked off in turns, between which the other streams go on."""
    async for arrived in generation:
        for start in range(0, len(arrived), _OUTPUTS_PER_TURN):
            if start:
                await asyncio.sleep(0)
            touched = job.absorb(arrived[start : start + _OUTPUTS_PER_TURN], generation)
            if stream.is_open:
                write_chunks = partial(reply.chunks, map(_take, touched))
                if events := await offload.run(write_chunks, _writing_cost_bytes(touched)):
                    await stream.write(events)


def _writing_cost_bytes(choices: list[Choice]) -> int:
    return _BYTES_PER_SCORE * sum(choice.untaken_scores for choice in choices)
