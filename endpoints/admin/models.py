"""Describes, plans, loads and unloads models of every task, and reloads the config."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, Literal, Self

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, ConfigDict, Field, model_validator

from backends.errors import ModelUnavailableError
from backends.serving.entry import ModelEntry
from backends.serving.language_model import ServedModel
from endpoints.generation.access import ModelAccess
from endpoints.generation.context import app_context
from endpoints.generation.control import PendingLoad, StalePreviewError
from endpoints.generation.models import (
    ModelNameQuery,
    ModelSelector,
    describe_optional_body,
    model_card,
    model_card_list,
    resolve_model_id,
)
from endpoints.http.auth import ADMIN_KEY, ANY_KEY, is_admin
from endpoints.http.body import Body, describe_body, parse_body
from endpoints.http.errors import ApiError
from endpoints.http.responses import CancellableResponse, EventStream, event
from loaders.files.folder_names import list_model_folders
from loaders.models.spec import ModelSpec
from loaders.planner.explain.report_json import plan_json

router = APIRouter()


_PROGRESS_INTERVAL_S = 0.1
_NONE_LOADED = (
    "No embedding model is loaded. Set embeddings.embedding_model_name in the config, or call "
    "/v1/model/embedding/load."
)


class LoadBody(Body):
    """Also takes every key of the config's `model:` section, with the same meaning."""

    model_config = ConfigDict(extra="allow")

    model_name: str | None = Field(
        default=None, description="Required: a folder in `model_dir`, or a model of the config."
    )
    keep_others: bool = Field(
        default=False, description="Add the model, rather than replace the others of its task."
    )
    skip_queue: bool = Field(default=False, description="Cancel running requests, rather than wait for them.")
    keep_settings: bool = Field(
        default=False, description="Change only these settings of the model whose id is `model_name`."
    )
    if_revision: str | None = Field(
        default=None,
        max_length=1024,
        description="The `revision` of a plan. The load is refused if the models have changed since.",
    )

    @model_validator(mode="after")
    def _keep_others_with_settings(self) -> Self:
        """A change of one model's settings is not meant to unload the others."""
        if "keep_others" not in self.model_fields_set:
            self.keep_others = self.keep_settings
        return self

    @property
    def model_keys(self) -> dict[str, Any]:
        return {"model_name": self.model_name, **(self.model_extra or {})}


class UnloadBody(ModelSelector):
    model_config = ConfigDict(extra="forbid")  # A misspelt model_name could unload the wrong model.

    skip_queue: bool = Field(default=False, description="Cancel running requests, rather than wait for them.")


class DismissBody(Body):
    model_name: str = Field(max_length=1024, description="An id in the status's `failed_loads`.")


class EmbeddingLoadBody(Body):
    embedding_model_name: str = Field(
        max_length=1024,
        validation_alias=AliasChoices("embedding_model_name", "name"),
        description="A folder in `embedding_model_dir`, or the config's embedding model.",
    )
    embeddings_device: Literal["cpu", "auto", "cuda", ""] = Field(
        default="", description="Unset: as in the config."
    )


@router.get("/v1/model", dependencies=ANY_KEY)
async def describe_model(request: Request, model_name: ModelNameQuery = None) -> dict[str, object]:
    """Returns a loaded model's card, with its effective limits."""
    access = ModelAccess(request)
    if model_name and (entry := access.find(model_name)).task != "generate":
        return _encoder_card(entry)
    model = access.current(model_name)
    template, spec = model.text.template, model.plan.spec
    created = app_context(request).registry.find(model.id).created
    draft_card = None
    if spec.draft:
        draft_card = model_card(_draft_id(model), created) | {
            "parameters": _context_parameters(model, spec.draft)
        }
    parameters = {
        **_context_parameters(model, spec),
        "max_batch_size": model.plan.limits.max_batch_size,
        "chunk_size": model.plan.limits.chunk_size,
        "prompt_template": template.name if template else None,
        "prompt_template_content": template.source if template else None,
        "use_vision": model.vision is not None,
        "draft": draft_card,
    }
    return model_card(model.id, created) | {"parameters": parameters}


@router.get("/v1/model/draft/list", dependencies=ANY_KEY)
async def list_draft_models(request: Request) -> dict[str, object]:
    """Lists the loaded draft models. An admin also sees the folders in `draft_model_dir`."""
    control = app_context(request).control
    models = filter(None, (entry.model for entry in ModelAccess(request).entries()))
    names = [_draft_id(model) for model in models if model.plan.spec.draft]
    if is_admin(request):
        names += await asyncio.to_thread(list_model_folders, control.defaults.draft_model.draft_model_dir)
    return model_card_list(names)


@router.get("/props", dependencies=ANY_KEY)
async def describe_properties(request: Request, model_name: ModelNameQuery = None) -> dict[str, object]:
    """Returns a loaded model's slots, template and context length, in llama.cpp's format."""
    model = ModelAccess(request).current(model_name)
    return {
        "total_slots": model.plan.limits.max_batch_size * len(model.plan.replicas),
        "chat_template": model.text.template.source if model.text.template else "",
        "default_generation_settings": {"n_ctx": model.max_seq_len},
    }


def _encoder_card(entry: ModelEntry) -> dict[str, object]:
    """During a swap, this is the version that still serves. One whose worker is restarting counts too."""
    for version in reversed(entry.encoder_versions):
        if any(replica.is_active for replica in version.replicas):
            return model_card(version.id, entry.created)
    raise ModelUnavailableError(" ".join(entry.errors) or f"{entry.id} is {entry.state}.")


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


@router.post("/v1/model/load", dependencies=ADMIN_KEY, openapi_extra=describe_body(LoadBody))
async def load_model(request: Request) -> Response:
    """Streams progress as server-sent events. The last one says `finished`, once the model serves."""
    body = await parse_body(request, LoadBody)
    context = app_context(request)
    with _stale_preview_as_conflict():
        load = await context.control.load(
            body.model_keys,
            keep_others=body.keep_others,
            skip_queue=body.skip_queue,
            keep_settings=body.keep_settings,
            if_revision=body.if_revision,
        )
    stream = EventStream(context.options.sse_ping_interval_s)
    return CancellableResponse(_stream_progress(load, stream), stream)


@router.post("/v1/model/plan", dependencies=ADMIN_KEY, openapi_extra=describe_body(LoadBody))
async def plan_model(request: Request) -> dict[str, Any]:
    """Returns the plan that /v1/model/load would follow for the same body, and changes nothing."""
    body = await parse_body(request, LoadBody)
    control = app_context(request).control
    preview = await control.plan(
        body.model_keys, keep_others=body.keep_others, keep_settings=body.keep_settings
    )
    return plan_json(preview.plan) | {
        "warnings": preview.warnings,
        "unloads": preview.unloads,
        "restarts": preview.restarts,
        "revision": preview.revision,
    }


@router.post("/v1/model/load/dismiss", dependencies=ADMIN_KEY, openapi_extra=describe_body(DismissBody))
async def dismiss_failed_load(request: Request) -> None:
    """Removes a model from the status's `failed_loads`, if it is there."""
    body = await parse_body(request, DismissBody)
    app_context(request).control.dismiss_failed_load(body.model_name)


@router.post("/v1/model/unload", dependencies=ADMIN_KEY, openapi_extra=describe_optional_body(UnloadBody))
async def unload_model(request: Request) -> None:
    """Responds once the memory is freed."""
    body = await parse_body(request, UnloadBody)
    context = app_context(request)
    model_id = resolve_model_id(context.registry, body.model_name)
    await context.control.unload(model_id, skip_queue=body.skip_queue)


@router.post("/v1/config/reload", dependencies=ADMIN_KEY)
async def reload_config(request: Request) -> dict[str, object]:
    """Rereads the config, and responds once it is applied. A bad file is a 400 and changes nothing."""
    reloaded = await app_context(request).control.reload()
    file_errors = {"file_errors": reloaded.file_errors} if reloaded.file_errors else {}
    return {"warnings": reloaded.warnings, "restart_needed": reloaded.restart_needed, **file_errors}


@contextmanager
def _stale_preview_as_conflict() -> Iterator[None]:
    try:
        yield
    except StalePreviewError as error:
        raise ApiError(str(error), status=409, param="if_revision", code="stale_preview") from None


async def _stream_progress(load: PendingLoad, stream: EventStream) -> bytes:
    """Reports every module once and in order, because clients advance their progress bar by one per event."""
    await stream.open()
    sizes: dict[str, int] = {}
    sent = 0
    # Unlike awaiting the task itself, `asyncio.wait` leaves it running if this coroutine is cancelled.
    while True:
        await asyncio.wait([load.outcome], timeout=_PROGRESS_INTERVAL_S)
        if load.outcome.cancelled():
            raise ModelUnavailableError(
                f"The load of {load.model_id} was cancelled, as the server is stopping."
            )
        done, planned = load.progress()
        sizes = sizes if any(sizes.values()) else planned
        if has_ended := load.outcome.done():
            with _stale_preview_as_conflict():
                load.outcome.result()
        *steps, last = _progress_steps(sizes)
        # The draft model's `finished` event is an extra step that has no module.
        due = len(steps) if has_ended else done + (0 < sizes.get("draft", 0) < done)
        for step in steps[sent:due]:
            await stream.write(_progress_event(step, () if sent else load.warnings))
            sent += 1
        if has_ended:
            return _progress_event(last, load.warnings)


def _progress_steps(sizes: dict[str, int]) -> list[dict[str, object]]:
    steps: list[dict[str, object]] = []
    for part, size in sizes.items():
        counts = [*((module, "processing") for module in range(1, size + 1)), (size or 1, "finished")]
        steps += [
            {"model_type": part, "module": module, "modules": size or 1, "status": status}
            for module, status in counts
        ]
    return steps


def _progress_event(step: dict[str, object], warnings: tuple[str, ...]) -> bytes:
    return event(msgspec.json.encode({**step, "warnings": warnings} if warnings else step))


@router.get("/v1/model/embedding", dependencies=ANY_KEY)
async def describe_embedding_model(request: Request) -> dict[str, object]:
    """Returns the card of the model of the `embeddings:` section."""
    if (entry := app_context(request).registry.embedding) is None:
        raise ModelUnavailableError(_NONE_LOADED)
    ModelAccess(request).check(entry)
    return _encoder_card(entry)


@router.get("/v1/model/embedding/list", dependencies=ANY_KEY)
async def list_embedding_models(request: Request) -> dict[str, object]:
    """Lists the loaded encoders. An admin also sees the folders in `embedding_model_dir`."""
    control, encoders = app_context(request).control, ModelAccess(request).encoders()
    names = [version.id for entry in encoders for version in entry.versions if version.is_serving]
    if is_admin(request):
        names += await asyncio.to_thread(list_model_folders, control.embedding_defaults.embedding_model_dir)
    return model_card_list(names)


@router.post(
    "/v1/model/embedding/load", dependencies=ADMIN_KEY, openapi_extra=describe_body(EmbeddingLoadBody)
)
async def load_embedding_model(request: Request) -> dict[str, object]:
    """Replaces the embedding model, and responds once the new one serves."""
    body = await parse_body(request, EmbeddingLoadBody)
    control = app_context(request).control
    await control.load_embedding(body.embedding_model_name, body.embeddings_device or None)
    return {"model_type": "embedding_model", "module": 1, "modules": 1, "status": "finished"}


@router.post("/v1/model/embedding/unload", dependencies=ADMIN_KEY)
async def unload_embedding_model(request: Request) -> None:
    """Responds once the memory is freed."""
    context = app_context(request)
    if not context.registry.embedding:
        raise ModelUnavailableError(_NONE_LOADED)
    await context.control.unload_embedding()
