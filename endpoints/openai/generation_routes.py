"""The two routes that generate text."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from backends.generation import Generation
from backends.registry import ModelRegistry
from backends.served_model import ServedModel
from endpoints.admin.inline import load_inline
from endpoints.attended_response import AttendedResponse, EventStream
from endpoints.auth import Keys
from endpoints.body import decode_object, describe_body, read_body, validate
from endpoints.offload import Offload
from endpoints.openai.chat_only import refuse_chat_fields
from endpoints.openai.choice import Choice
from endpoints.openai.job import Job, prepare_chat, prepare_completion
from endpoints.openai.limits import check_limits
from endpoints.openai.parameters import ChatParameters, CompletionParameters, GenerationParameters
from endpoints.openai.replies import ChatReply, CompletionReply, Reply
from endpoints.openai.unsupported import refuse_unsupported
from endpoints.options import HttpOptions
from endpoints.origins import is_foreign_page
from endpoints.presets import Presets
from endpoints.request_log import without_keys
from loaders.limits import LimitSettings

logger = logging.getLogger(__name__)
router = APIRouter()

_OUTPUTS_PER_TURN = 256
_BYTES_PER_SCORE = 8  # a logprob takes as long to write as this much text takes to tokenize

_take = methodcaller("take")

Parameters = TypeVar("Parameters", bound=GenerationParameters)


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
    registry: ModelRegistry = request.app.state.registry
    options: HttpOptions = request.app.state.options
    offload: Offload = request.app.state.offload
    parameters, body_bytes = await _read_parameters(request, parameters_kind)
    received_s = time.monotonic()

    async def produce(stream: EventStream) -> bytes:
        if not is_foreign_page(request):  # with keys off, it would pass for an admin
            await load_inline(request, parameters.model)
        async with registry.use(parameters.model) as model:
            job = await offload.run(
                lambda: prepare(parameters, model, options.limits),
                (body_bytes + len(parameters.negative_prompt or "")) * parameters.n,
                may_wait=_may_have_grammar(parameters),
            )
            reply = reply_kind(
                model.id, model.text.tokenizer, include_usage=parameters.stream_options.include_usage
            )
            _log_job(job, reply.id, options, request.app.state.keys)
            with job.submit(model, received_s) as generation:
                if parameters.stream:
                    await stream.open()
                await _follow(generation, job, reply, stream, offload)
        if stream.is_open:
            return reply.closing_chunks(job.usage())
        return await offload.run(
            lambda: reply.whole(map(_take, job.choices), job.usage()), _writing_cost_bytes(job.choices)
        )

    return AttendedResponse(produce, options.sse_ping_interval_s if parameters.stream else 0)


async def _read_parameters(request: Request, kind: type[Parameters]) -> tuple[Parameters, int]:
    """The parameters, and the size of the body, which is itself let go."""
    state = request.app.state
    limits: LimitSettings = state.options.limits
    offload: Offload = state.offload
    presets: Presets | None = state.presets
    content = await read_body(request)

    def parse() -> Parameters:
        fields = decode_object(content, limits)
        if presets:
            fields = presets.apply(fields)
        check_limits(fields, limits)
        refuse_unsupported(fields)
        if kind is CompletionParameters:
            refuse_chat_fields(fields)
        return validate(kind, fields)

    return await offload.run(parse, len(content)), len(content)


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


def _may_have_grammar(parameters: GenerationParameters) -> bool:
    has_tools = isinstance(parameters, ChatParameters) and (parameters.tools or parameters.functions)
    return bool(has_tools or parameters.has_format)


def _writing_cost_bytes(choices: list[Choice]) -> int:
    return _BYTES_PER_SCORE * sum(choice.untaken_scores for choice in choices)


def _log_job(job: Job, reply_id: str, options: HttpOptions, keys: Keys | None) -> None:
    """`%r` escapes line breaks and terminal codes, so a client's text cannot pass for a line of the log."""
    for choice in job.choices[:: job.choices_per_prompt]:
        prompt, request = choice.prompt, choice.request
        if options.log_prompt:
            shown = prompt.ids if prompt.text is None else without_keys(prompt.text, keys)
            logger.info("%s prompt: %r", reply_id, shown)
        if options.log_generation_params:
            logger.info(
                "%s parameters: n=%d, max_tokens=%d, min_tokens=%d, stop=%r, %r",
                reply_id,
                job.choices_per_prompt,
                request.max_tokens,
                request.min_tokens,
                [*(without_keys(stop, keys) for stop in choice.stops), *sorted(request.stop_token_ids)],
                request.sampling,
            )
