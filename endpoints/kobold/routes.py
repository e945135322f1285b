"""Kobold's routes, which answer only while `network.api_servers` lists them."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from fastapi import APIRouter, Depends, Request, Response
from msgspec.json import encode

from backends.serving.generation import Generation
from backends.serving.language_model import ServedModel
from endpoints.generation.access import ModelAccess
from endpoints.generation.context import app_context
from endpoints.generation.models import ModelSelector, use_model
from endpoints.generation.outputs import Choice, ChoiceGroup, Delta
from endpoints.generation.pipeline import respond
from endpoints.generation.protocol import Protocol
from endpoints.generation.request import GenerationRequest
from endpoints.generation.tokens import check_length
from endpoints.http.auth import ANY_KEY, caller_of
from endpoints.http.body import Body, describe_body, parse_body
from endpoints.http.errors import ApiError
from endpoints.http.responses import event, json_response
from endpoints.kobold.parameters import GenerationSelector, KoboldFields, KoboldParameters, to_completion

v1_router = APIRouter()
extra_router = APIRouter()


@dataclass
class Progress:
    sent: list[str] = field(default_factory=list)
    is_aborted: bool = False
    _choice: Choice | None = None
    _generation: Generation | None = None

    @property
    def text(self) -> str:
        return "".join(self.sent) + (self._choice.pending_text if self._choice else "")

    def attach(self, choice: Choice, generation: Generation) -> None:
        self._choice, self._generation = choice, generation
        if self.is_aborted:  # It was aborted while waiting for its model.
            self.abort()

    def abort(self) -> None:
        self.is_aborted = True
        if self._generation:
            self._generation.cancel(0)


class RunningGenerations:
    """Running generations by `genkey`. Clients choose short ones, so each API key sees only its own."""

    def __init__(self) -> None:
        self._running: dict[tuple[str, str], Progress] = {}

    def find(self, caller: str, genkey: str) -> Progress | None:
        return self._running.get((caller, genkey))

    @contextmanager
    def track(self, caller: str, genkey: str, progress: Progress) -> Iterator[None]:
        """If two generations share a genkey, the later one is found. One without a genkey never is."""
        if genkey:
            self._running[caller, genkey] = progress
        try:
            yield
        finally:
            if self.find(caller, genkey) is progress:
                del self._running[caller, genkey]


@v1_router.post("/generate", dependencies=ANY_KEY, openapi_extra=describe_body(KoboldFields))
async def generate(request: Request) -> Response:
    """Continues a prompt."""
    return await respond(request, _Kobold(request, streams=False))


@extra_router.post("/generate/stream", dependencies=ANY_KEY, openapi_extra=describe_body(KoboldFields))
async def generate_stream(request: Request) -> Response:
    """Continues a prompt, as server-sent events."""
    return await respond(request, _Kobold(request, streams=True))


@extra_router.get("/generate/check", dependencies=ANY_KEY, include_in_schema=False)
@extra_router.post("/generate/check", dependencies=ANY_KEY, openapi_extra=describe_body(GenerationSelector))
async def check_generation(request: Request) -> Response:
    """Returns the text so far. `results` is empty before the first text and after the generation ends."""
    progress = await _find(request)
    text = progress.text if progress else ""
    return json_response({"results": [{"text": text}] if text else []})


@extra_router.post("/abort", dependencies=ANY_KEY, openapi_extra=describe_body(GenerationSelector))
async def abort_generation(request: Request) -> dict[str, bool]:
    """Stops a generation. Its own request then returns the text so far."""
    if progress := await _find(request):
        progress.abort()
    return {"success": progress is not None}


async def _find(request: Request) -> Progress | None:
    body = await parse_body(request, GenerationSelector)
    return app_context(request).state(RunningGenerations).find(caller_of(request).identity, body.genkey)


class _Kobold(Protocol[KoboldParameters]):
    kind = KoboldParameters

    def __init__(self, request: Request, *, streams: bool) -> None:
        self.id = f"kobold-{secrets.token_hex(16)}"
        self._request = request
        self._streams = streams
        self._progress = Progress()

    def to_request(self, body: dict[str, Any]) -> GenerationRequest:
        return to_completion(body)

    def streams(self, parameters: KoboldParameters, allows_streams: bool) -> bool:
        return self._streams

    def serving(self, parameters: KoboldParameters) -> AbstractContextManager[None]:
        parameters.model = parameters.model or ModelAccess(self._request).first_loaded_id()
        running = app_context(self._request).state(RunningGenerations)
        return running.track(caller_of(self._request).identity, parameters.genkey, self._progress)

    def start(
        self, parameters: KoboldParameters, model: ServedModel, group: ChoiceGroup, generation: Generation
    ) -> bytes:
        self._progress.attach(group.choices[0], generation)
        return b""

    def encode_chunks(self, deltas: Iterable[Delta]) -> bytes:
        texts = [delta.text for delta in deltas if delta.text]
        self._progress.sent += texts
        return b"".join(_message(text, None) for text in texts)

    def encode_final_chunks(self, group: ChoiceGroup) -> bytes:
        return _message("", group.choices[0].finish_reason or "stop")

    def encode_response(self, group: ChoiceGroup) -> bytes:
        [choice] = group.choices
        return encode(
            {"results": [{"text": choice.take().text, "finish_reason": choice.finish_reason or "stop"}]}
        )


def _message(text: str, finish_reason: str | None) -> bytes:
    return b"event: message\n" + event(encode({"token": text, "finish_reason": finish_reason}))


class CountBody(ModelSelector):
    prompt: str


class SoftPromptBody(Body):
    value: Literal[""] = ""


# Clients enable features by these two version numbers: streaming, aborting, token counts and `memory`.
@v1_router.get("/info/version")
async def get_version() -> dict[str, str]:
    return {"result": "1.2.5"}


@extra_router.get("/version")
async def get_extra_version() -> dict[str, str]:
    return {"result": "KoboldCpp", "version": "1.74"}


@v1_router.get("/model", dependencies=ANY_KEY)
async def get_model(request: Request) -> Response:
    """Names the model that serves a request without `model`."""
    async with use_model(request, None) as model:
        return json_response({"result": f"gpuloom/{model.id}"})


@v1_router.get("/config/max_length", dependencies=ANY_KEY)
@v1_router.get("/config/max_context_length", dependencies=ANY_KEY)
@extra_router.get("/true_max_context_length", dependencies=ANY_KEY)
async def get_context_length(request: Request) -> Response:
    """Returns the limit on a request's prompt and output tokens together."""
    async with use_model(request, None) as model:
        return json_response({"value": model.max_seq_len})


@extra_router.post("/tokencount", dependencies=ANY_KEY, openapi_extra=describe_body(CountBody))
async def count_tokens(request: Request) -> Response:
    """Returns a prompt's token ids and their count."""
    body = await parse_body(request, CountBody)
    context, caller = app_context(request), caller_of(request).identity
    async with use_model(request, body.model_name) as model:
        return await context.threads.run(len(body.prompt), _count, body.prompt, model, caller=caller)


def _count(prompt: str, model: ServedModel) -> Response:
    check_length(len(prompt), "characters", model, "prompt")
    ids = model.text.tokenizer.encode(prompt)
    return json_response({"value": len(ids), "ids": ids})


@v1_router.get("/config/soft_prompts_list")
async def list_soft_prompts() -> dict[str, list[str]]:
    """Soft prompts are not supported, so the list is empty."""
    return {"values": []}


@v1_router.get("/config/soft_prompt")
async def get_soft_prompt() -> dict[str, str]:
    return {"value": ""}


@v1_router.put("/config/soft_prompt", openapi_extra=describe_body(SoftPromptBody))
async def set_soft_prompt(request: Request) -> dict[str, str]:
    """Only "no soft prompt" can be chosen."""
    await parse_body(request, SoftPromptBody)
    return {}


async def _require_enabled(request: Request) -> None:
    if not app_context(request).options.serves_kobold:
        raise ApiError("Kobold's routes are off. Add kobold to network.api_servers.", status=404)


router = APIRouter(prefix="/api", tags=["Kobold"], dependencies=[Depends(_require_enabled)])
router.include_router(v1_router, prefix="/v1")
router.include_router(v1_router, prefix="/latest", include_in_schema=False)
router.include_router(extra_router, prefix="/extra")
