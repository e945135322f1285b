"""Describes a loaded model, as TabbyAPI's and llama.cpp's clients expect."""

import asyncio
from pathlib import PurePosixPath
from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, ConfigDict, Field

from backends.errors import ModelUnavailableError
from backends.serving.language_model import ServedModel
from backends.serving.registry import ModelRegistry
from endpoints.generation.control import DaemonControl, PendingLoad
from endpoints.generation.models import AboutModel, NameInQuery, describe_optional_body, id_to_change
from endpoints.http.auth import ADMIN_KEY, ANY_KEY, is_admin
from endpoints.http.body import Body, describe_body, parse_body
from endpoints.http.context import HttpOptions
from endpoints.http.responses import AttendedResponse, EventStream, event
from endpoints.openai.models import card, card_list
from loaders.files.folder_names import list_model_folders
from loaders.models.spec import ModelSpec
from loaders.planner.explain.report import plan_json

router = APIRouter()


@router.get("/v1/model", dependencies=ANY_KEY)
async def describe_model(request: Request, model_name: NameInQuery = None) -> dict[str, object]:
    """A loaded model's card, with the limits that it was given."""
    registry: ModelRegistry = request.app.state.registry
    model = registry.current(model_name or None)
    template, spec, created = (
        model.text.template,
        model.plan.spec,
        registry.find(model.id).created,
    )
    draft_card = None
    if spec.draft:
        draft_card = card(_draft_id(model), created) | {"parameters": _context_parameters(model, spec.draft)}
    parameters = {
        **_context_parameters(model, spec),
        "max_batch_size": model.plan.limits.max_batch_size,
        "chunk_size": model.plan.limits.chunk_size,
        "prompt_template": template.name if template else None,
        "prompt_template_content": template.source if template else None,
        "use_vision": False,
        "draft": draft_card,
    }
    return card(model.id, created) | {"parameters": parameters}


@router.get("/v1/model/draft/list", dependencies=ANY_KEY)
async def list_draft_models(request: Request) -> dict[str, object]:
    """The draft models that are loaded. An admin also sees the folders of `draft_model_dir`."""
    control: DaemonControl = request.app.state.control
    registry: ModelRegistry = request.app.state.registry
    models = filter(None, (entry.model for entry in registry.entries()))
    names = [_draft_id(model) for model in models if model.plan.spec.draft]
    if is_admin(request):
        names += await asyncio.to_thread(list_model_folders, control.defaults.draft_model.draft_model_dir)
    return card_list(names)


@router.get("/props", dependencies=ANY_KEY)
async def describe_properties(request: Request, model_name: NameInQuery = None) -> dict[str, object]:
    """A loaded model's slots, template and context length, in llama.cpp's shape."""
    registry: ModelRegistry = request.app.state.registry
    model = registry.current(model_name or None)
    return {
        "total_slots": model.plan.limits.max_batch_size * len(model.plan.replicas),
        "chat_template": model.text.template.source if model.text.template else "",
        "default_generation_settings": {"n_ctx": model.max_seq_len},
    }


def _draft_id(model: ServedModel) -> str:
    return PurePosixPath(model.settings.draft_model.draft_model_name or "").name


def _context_parameters(model: ServedModel, spec: ModelSpec) -> dict[str, object]:
    rope = spec.rope
    return {
        "max_seq_len": model.max_seq_len,
        "cache_size": model.cache_tokens,
        "cache_mode": spec.cache_format,
        "rope_scale": rope.factor if rope.rope_type == "linear" else rope.position_divisor,
        "rope_alpha": rope.alpha,
    }


load_router = APIRouter(dependencies=ADMIN_KEY)

_PROGRESS_INTERVAL_S = 0.1


class LoadBody(Body):
    """Also takes every key of the config's `model:` section, with the same meaning."""

    model_config = ConfigDict(extra="allow")

    model_name: str | None = Field(
        default=None, description="Required: a folder in `model_dir`, or a model of the config."
    )
    keep_others: bool = Field(default=False, description="Add the model, rather than replace the others.")
    skip_queue: bool = Field(default=False, description="Cancel running requests, rather than wait for them.")

    @property
    def model_keys(self) -> dict[str, Any]:
        return {"model_name": self.model_name, **(self.model_extra or {})}


class UnloadBody(AboutModel):
    model_config = ConfigDict(extra="forbid")  # under a misspelt model_name, the wrong model could go

    skip_queue: bool = Field(default=False, description="Cancel running requests, rather than wait for them.")


@load_router.post("/v1/model/load", openapi_extra=describe_body(LoadBody))
async def load_model(request: Request) -> Response:
    """Answers with server-sent progress events. The last says `finished`, once the model serves."""
    body = await parse_body(request, LoadBody)
    control: DaemonControl = request.app.state.control
    options: HttpOptions = request.app.state.options
    load = await control.load(body.model_keys, keep_others=body.keep_others, skip_queue=body.skip_queue)
    return AttendedResponse(lambda stream: _report(load, stream), options.sse_ping_interval_s)


@load_router.post("/v1/model/plan", openapi_extra=describe_body(LoadBody))
async def plan_model(request: Request) -> dict[str, Any]:
    """What the same body would lead to at /v1/model/load. Nothing is changed."""
    body = await parse_body(request, LoadBody)
    control: DaemonControl = request.app.state.control
    plan, warnings = await control.plan(body.model_keys, keep_others=body.keep_others)
    return plan_json(plan) | {"warnings": warnings}


@load_router.post("/v1/model/unload", openapi_extra=describe_optional_body(UnloadBody))
async def unload_model(request: Request) -> None:
    """Answers once the memory is back."""
    body = await parse_body(request, UnloadBody)
    control: DaemonControl = request.app.state.control
    model_id = id_to_change(request.app.state.registry, body.model_name)
    await control.unload(model_id, skip_queue=body.skip_queue)


@load_router.post("/v1/config/reload")
async def reload_config(request: Request) -> dict[str, object]:
    """Reads the config now, and answers once it is in force. A bad file is a 400 and changes nothing."""
    control: DaemonControl = request.app.state.control
    reloaded = await control.reload()
    return {"warnings": reloaded.warnings, "restart_needed": reloaded.restart_needed}


async def _report(load: PendingLoad, stream: EventStream) -> bytes:
    """Each module is counted once and in order, as clients move their bar by one for each event."""
    await stream.open()
    sizes: dict[str, int] = {}
    sent = 0
    # Unlike awaiting the outcome itself, `wait` leaves it running when this is cancelled.
    while True:
        await asyncio.wait([load.outcome], timeout=_PROGRESS_INTERVAL_S)
        if load.outcome.cancelled():
            raise ModelUnavailableError(
                f"The load of {load.model_id} was given up, as the server is stopping."
            )
        done, planned = load.progress()
        sizes = sizes if any(sizes.values()) else planned
        if has_ended := load.outcome.done():
            load.outcome.result()
        *steps, last = _steps(sizes)
        # The draft's `finished` is a step of its own, which no module stands for.
        due = len(steps) if has_ended else done + (0 < sizes.get("draft", 0) < done)
        for step in steps[sent:due]:
            await stream.write(_progress(step, () if sent else load.warnings))
            sent += 1
        if has_ended:
            return _progress(last, load.warnings)


def _steps(sizes: dict[str, int]) -> list[dict[str, object]]:
    steps: list[dict[str, object]] = []
    for part, size in sizes.items():
        counts = [*((module, "processing") for module in range(1, size + 1)), (size or 1, "finished")]
        steps += [
            {"model_type": part, "module": module, "modules": size or 1, "status": status}
            for module, status in counts
        ]
    return steps


def _progress(step: dict[str, object], warnings: tuple[str, ...]) -> bytes:
    return event(msgspec.json.encode({**step, "warnings": warnings} if warnings else step))


embedding_router = APIRouter()

_NONE_LOADED = (
    "No embedding model is loaded. Set embeddings.embedding_model_name in the config, or call "
    "/v1/model/embedding/load."
)


class EmbeddingLoad(Body):
    embedding_model_name: str = Field(
        max_length=1024,
        validation_alias=AliasChoices("embedding_model_name", "name"),
        description="A folder in `embedding_model_dir`, or the config's embedding model.",
    )
    embeddings_device: Literal["cpu", "auto", "cuda", ""] = Field(
        default="", description="Unset: as in the config."
    )


@embedding_router.get("/v1/model/embedding", dependencies=ANY_KEY)
async def describe_embedding_model(request: Request) -> dict[str, object]:
    """The card of the embedding model that serves."""
    registry: ModelRegistry = request.app.state.registry
    if registry.embedder is None:
        loading = registry.embedding.holds_requests and f"{registry.embedding.id} is loading."
        raise ModelUnavailableError(loading or registry.embedding_error or _NONE_LOADED)
    return card(registry.embedder.model.id, registry.embedding.created)


@embedding_router.get("/v1/model/embedding/list", dependencies=ANY_KEY)
async def list_embedding_models(request: Request) -> dict[str, object]:
    """The one that is loaded. An admin also sees the folders of `embedding_model_dir`."""
    control: DaemonControl = request.app.state.control
    registry: ModelRegistry = request.app.state.registry
    names = [registry.embedder.model.id] if registry.embedder else []
    if is_admin(request):
        names += await asyncio.to_thread(list_model_folders, control.embedding_defaults.embedding_model_dir)
    return card_list(names)


@embedding_router.post(
    "/v1/model/embedding/load", dependencies=ADMIN_KEY, openapi_extra=describe_body(EmbeddingLoad)
)
async def load_embedding_model(request: Request) -> dict[str, object]:
    """Replaces the embedding model, and answers once the new one serves."""
    body = await parse_body(request, EmbeddingLoad)
    control: DaemonControl = request.app.state.control
    await control.load_embedding(body.embedding_model_name, body.embeddings_device or None)
    return {"model_type": "embedding_model", "module": 1, "modules": 1, "status": "finished"}


@embedding_router.post("/v1/model/embedding/unload", dependencies=ADMIN_KEY)
async def unload_embedding_model(request: Request) -> None:
    """Answers once the memory is back."""
    control: DaemonControl = request.app.state.control
    registry: ModelRegistry = request.app.state.registry
    if not registry.embedding.id:
        raise ModelUnavailableError(_NONE_LOADED)
    await control.unload_embedding()
