"""Kobold's routes that generate, and those that look at a generation or stop it."""

import secrets

from fastapi import APIRouter, Request, Response
from msgspec.json import encode

from backends.served_model import ServedModel
from endpoints.admin.access import ANY_KEY
from endpoints.admin.targets import first_loaded_id
from endpoints.attended_response import AttendedResponse, EventStream, event
from endpoints.auth import caller_of
from endpoints.body import describe_body, parse_body
from endpoints.kobold.parameters import AboutGeneration, KoboldFields, KoboldParameters, as_completion
from endpoints.kobold.progress import Progress, ProgressBoard
from endpoints.openai.job import Job
from endpoints.openai.preparation import prepare_completion
from endpoints.openai.submission import log_job, prepared_job, receive
from loaders.limits import LimitSettings

v1_router = APIRouter()
extra_router = APIRouter()


@v1_router.post("/generate", dependencies=ANY_KEY, openapi_extra=describe_body(KoboldFields))
async def generate(request: Request) -> Response:
    """Continue a prompt."""
    return await _respond(request, streams=False)


@extra_router.post("/generate/stream", dependencies=ANY_KEY, openapi_extra=describe_body(KoboldFields))
async def generate_stream(request: Request) -> Response:
    """Continue a prompt, as server-sent events."""
    return await _respond(request, streams=True)


@extra_router.get("/generate/check", dependencies=ANY_KEY, include_in_schema=False)
@extra_router.post("/generate/check", dependencies=ANY_KEY, openapi_extra=describe_body(AboutGeneration))
async def check_generation(request: Request) -> Response:
    """The text so far. `results` is empty until there is some, and once the generation has ended."""
    progress = await _find(request)
    results = [{"text": "".join(progress.texts)}] if progress and progress.texts else []
    return Response(encode({"results": results}), media_type="application/json")


@extra_router.post("/abort", dependencies=ANY_KEY, openapi_extra=describe_body(AboutGeneration))
async def abort_generation(request: Request) -> dict[str, bool]:
    """End a generation, whose own request then gets the text so far."""
    if progress := await _find(request):
        progress.abort()
    return {"success": progress is not None}


async def _find(request: Request) -> Progress | None:
    board: ProgressBoard = request.app.state.kobold_progress
    return board.find(caller_of(request), (await parse_body(request, AboutGeneration)).genkey)


async def _respond(request: Request, streams: bool) -> Response:
    board: ProgressBoard = request.app.state.kobold_progress
    received = await receive(request, KoboldParameters, as_completion)
    parameters = received.parameters
    parameters.model = parameters.model or first_loaded_id(request.app.state.registry)

    async def produce(stream: EventStream) -> bytes:
        with board.posting(caller_of(request), parameters.genkey) as progress:
            async with prepared_job(request, received, _prepare) as (job, model):
                log_job(request, job, f"kobold-{secrets.token_hex(16)}")
                [choice] = job.choices
                with job.submit(model, received.at_s) as generation:
                    progress.follow(generation)
                    if streams:
                        await stream.open()
                    async for arrived in generation:
                        job.absorb(arrived, generation)
                        if text := choice.take().text:
                            progress.texts.append(text)
                            if streams:
                                await stream.write(_message(text, None))
        reason = choice.finish_reason or "stop"
        if streams:
            return _message("", reason)
        return encode({"results": [{"text": "".join(progress.texts), "finish_reason": reason}]})

    return AttendedResponse(produce, request.app.state.options.sse_ping_interval_s if streams else 0)


def _prepare(parameters: KoboldParameters, model: ServedModel, limits: LimitSettings) -> Job:
    parameters.max_tokens = parameters.max_tokens or model.max_seq_len
    return prepare_completion(parameters, model, limits)


def _message(text: str, finish_reason: str | None) -> bytes:
    return b"event: message\n" + event(encode({"token": text, "finish_reason": finish_reason}))
