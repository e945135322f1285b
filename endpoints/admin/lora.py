"""Lists, loads and unloads LoRA adapters."""

import asyncio
import time

from fastapi import APIRouter, Request
from pydantic import Field, ValidationError

from backends.serving.entry import ModelEntry
from endpoints.generation.access import ModelAccess
from endpoints.generation.context import app_context
from endpoints.generation.models import (
    ModelNameQuery,
    ModelSelector,
    describe_optional_body,
    resolve_model_id,
)
from endpoints.http.auth import ADMIN_KEY, ANY_KEY, is_admin
from endpoints.http.body import Body, describe_body, parse_body
from endpoints.http.errors import ApiError, quoted
from loaders.checkpoint.lora_folder import list_lora_folders
from loaders.files.folder_names import safe_relative_path
from loaders.models.lora import MAX_LORAS, LoraAdapter
from loaders.settings.model import LoraChoice

router = APIRouter()


class LoraItem(Body, extra="forbid"):
    name: str = Field(max_length=1024, description="A folder in `lora_dir`.")
    scaling: float = Field(default=1.0, description="Scales the adapter's output.")
    active: bool = Field(default=True, description="Apply it to requests that name no adapter.")


class LoraUnloadBody(ModelSelector):
    skip_queue: bool = Field(default=False, description="Cancel running requests, rather than wait for them.")


class LoraLoadBody(LoraUnloadBody, extra="forbid"):
    loras: list[LoraItem] = Field(max_length=MAX_LORAS, description="Replaces the loaded adapters.")


@router.get("/v1/loras", dependencies=ANY_KEY)
@router.get("/v1/lora/list", dependencies=ANY_KEY)
async def list_adapters(request: Request, model_name: ModelNameQuery = None) -> dict[str, object]:
    """Lists the loaded adapters. An admin also sees the other folders in `lora_dir`."""
    context = app_context(request)
    entry = _find_entry(request, model_name)
    cards = {adapter.name: _card(adapter.name, adapter) for adapter in _adapters(entry)}
    if is_admin(request):
        lora_dir = (entry.settings if entry else context.control.defaults).lora.lora_dir
        names = await asyncio.to_thread(list_lora_folders, lora_dir)
        cards = {name: _card(name, None) for name in names} | cards
    return {"object": "list", "data": list(cards.values())}


@router.get("/v1/lora", dependencies=ANY_KEY)
async def list_loaded_adapters(request: Request, model_name: ModelNameQuery = None) -> dict[str, object]:
    """Lists a model's loaded adapters."""
    entry = _find_entry(request, model_name)
    return {"object": "list", "data": [_card(adapter.name, adapter) for adapter in _adapters(entry)]}


@router.post("/v1/lora/load", dependencies=ADMIN_KEY, openapi_extra=describe_body(LoraLoadBody))
async def load_adapters(request: Request) -> dict[str, object]:
    """Replaces a model's adapters with the valid ones in the list. If none is valid, nothing changes."""
    body = await parse_body(request, LoraLoadBody)
    context = app_context(request)
    model_id = resolve_model_id(context.registry, body.model_name)
    if not body.loras:
        raise ApiError("loras is empty. To have no adapter, call /v1/lora/unload.", param="loras")
    choices: dict[str, LoraChoice] = {}
    reasons = {}
    for item in body.loras:
        if isinstance(choice := _choice_or_reason(item), str):
            reasons[item.name] = choice
        elif choices.setdefault(choice.name, choice) is not choice:
            raise ApiError(f"loras names {quoted(choice.name)} twice.", param="loras")
    reasons |= await context.control.load_adapters(
        model_id, list(choices.values()), skip_queue=body.skip_queue
    )
    return {
        "success": [name for name in choices if name not in reasons],
        "failure": list(reasons),
        "reasons": reasons,
    }


@router.post("/v1/lora/unload", dependencies=ADMIN_KEY, openapi_extra=describe_optional_body(LoraUnloadBody))
async def unload_adapters(request: Request) -> None:
    """Unloads all of a model's adapters. Its workers keep running."""
    body = await parse_body(request, LoraUnloadBody)
    context = app_context(request)
    control, registry = context.control, context.registry
    if body.model_name or any(entry.adapter_names for entry in registry.entries()):
        await control.unload_adapters(resolve_model_id(registry, body.model_name), skip_queue=body.skip_queue)


def _choice_or_reason(item: LoraItem) -> LoraChoice | str:
    if (name := safe_relative_path(item.name)) is None:
        return "Name a folder inside lora_dir, with no leading / and no `..`."
    try:
        return LoraChoice(name=name, scaling=item.scaling, active=item.active)
    except ValidationError as error:
        problem = error.errors()[0]
        return f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}."


def _find_entry(request: Request, name: str | None) -> ModelEntry | None:
    """Unlike `registry.current`, this also finds a model while its adapters are being changed."""
    access = ModelAccess(request)
    if name:
        access.check(entry := access.find(name))  # A key for one adapter does not see the others.
        return entry
    return next((entry for entry in access.entries() if entry.replicas), None)


def _adapters(entry: ModelEntry | None) -> tuple[LoraAdapter, ...]:
    model = entry and (entry.model or next(reversed(entry.language_versions), None))
    return model.plan.spec.loras if model else ()


def _card(name: str, loaded: LoraAdapter | None) -> dict[str, object]:
    identity = {"id": name, "object": "lora", "created": int(time.time()), "owned_by": "gpuloom"}
    return identity | {
        "scaling": loaded.scaling if loaded else None,
        "active": bool(loaded and loaded.active),
    }
