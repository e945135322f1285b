"""Running generations by their `genkey`, for the calls that look at one or stop it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from fastapi import APIRouter, Depends, Request, Response
from msgspec.json import encode

from backends.serving.generation import Generation
from backends.serving.language_model import ServedModel
from endpoints.admin.tokens import answer_with_model, check_length
from endpoints.generation.models import AboutModel, first_loaded_id
from endpoints.generation.outputs import Job
from endpoints.generation.pipeline import log_job, prepared_job, receive
from endpoints.generation.preparation import prepare_completion
from endpoints.http.auth import ANY_KEY, caller_of
from endpoints.http.body import Body, describe_body, parse_body
from endpoints.http.errors import ApiError
from endpoints.http.responses import AttendedResponse, EventStream, event
from endpoints.kobold.parameters import AboutGeneration, KoboldFields, KoboldParameters, as_completion
from loaders.settings.limits import LimitSettings


@dataclass
class Progress:
    texts: list[str] = field(default_factory=list)
    is_aborted: bool = False
    _generation: Generation | None = None

    def follow(self, generation: Generation) -> None:
        self._generation = generation
        if self.is_aborted:  # while it waited for its model
            self.abort()

    def abort(self) -> None:
        self.is_aborted = True
        if self._generation:
            self._generation.cancel(0)


class ProgressBoard:
    """Clients choose short keys, so a caller sees only those that came with its own API key."""

    def __init__(self) -> None:
        self._running: dict[tuple[bytes, str], Progress] = {}

    def find(self, caller: bytes, genkey: str) -> Progress | None:
        return self._running.get((caller, genkey))

    @contextmanager
    def posting(self, caller: bytes, genkey: str) -> Iterator[Progress]:
        """Of two with one name, the later is found. One with no name never is."""
        progress = Progress()
        if genkey:
            self._running[caller, genkey] = progress
        try:
            yield progress
        finally:
            if self.find(caller, genkey) is progress:
                del self._running[caller, genkey]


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


class CountBody(AboutModel):
    prompt: str


class SoftPromptBody(Body):
    value: Literal[""] = ""


# Clients switch features on by these two versions: streaming, aborting, token counts, `memory`.
@v1_router.get("/info/version")
async def get_version() -> dict[str, str]:
    return {"result": "1.2.5"}


@extra_router.get("/version")
async def get_extra_version() -> dict[str, str]:
    return {"result": "KoboldCpp", "version": "1.74"}


@v1_router.get("/model", dependencies=ANY_KEY)
async def get_model(request: Request) -> Response:
    """The model that answers a request that names none."""
    return await answer_with_model(request, None, lambda model: {"result": f"gpuloom/{model.id}"}, 0)


@v1_router.get("/config/max_length", dependencies=ANY_KEY)
@v1_router.get("/config/max_context_length", dependencies=ANY_KEY)
@extra_router.get("/true_max_context_length", dependencies=ANY_KEY)
async def get_context_length(request: Request) -> Response:
    """Tokens of prompt and output in one request."""
    return await answer_with_model(request, None, lambda model: {"value": model.max_seq_len}, 0)


@extra_router.post("/tokencount", dependencies=ANY_KEY, openapi_extra=describe_body(CountBody))
async def count_tokens(request: Request) -> Response:
    """The ids of a prompt, and their number."""
    body = await parse_body(request, CountBody)

    def count(model: ServedModel) -> dict[str, object]:
        check_length(len(body.prompt), "characters", model, "prompt")
        ids = model.text.tokenizer.encode(body.prompt)
        return {"value": len(ids), "ids": ids}

    return await answer_with_model(request, body.model_name, count, len(body.prompt))


@v1_router.get("/config/soft_prompts_list")
async def list_soft_prompts() -> dict[str, list[str]]:
    """There are none."""
    return {"values": []}


@v1_router.get("/config/soft_prompt")
async def get_soft_prompt() -> dict[str, str]:
    return {"value": ""}


@v1_router.put("/config/soft_prompt", openapi_extra=describe_body(SoftPromptBody))
async def set_soft_prompt(request: Request) -> dict[str, str]:
    """Only "no soft prompt" can be chosen."""
    await parse_body(request, SoftPromptBody)
    return {}


async def _require_switched_on(request: Request) -> None:
    if not request.app.state.options.serves_kobold:
        raise ApiError("Kobold's routes are off. Add kobold to network.api_servers.", status=404)


router = APIRouter(prefix="/api", tags=["Kobold"], dependencies=[Depends(_require_switched_on)])
router.include_router(v1_router, prefix="/v1")
router.include_router(v1_router, prefix="/latest", include_in_schema=False)
router.include_router(extra_router, prefix="/extra")
