"""Lists, loads and unloads LoRA adapters."""

import asyncio
import time

from fastapi import APIRouter, Request
from pydantic import Field, ValidationError

from backends.serving.registry import ModelEntry, ModelRegistry
from endpoints.generation.control import DaemonControl
from endpoints.generation.models import AboutModel, NameInQuery, describe_optional_body, id_to_change
from endpoints.http.auth import ADMIN_KEY, ANY_KEY, is_admin
from endpoints.http.body import Body, describe_body, parse_body
from endpoints.http.errors import ApiError, quoted
from loaders.checkpoint.lora_folder import list_lora_folders
from loaders.files.folder_names import safe_relative_path
from loaders.models.lora import MAX_LORAS, LoraAdapter
from loaders.settings.model import LoraChoice

router = APIRouter()


class AdapterOrder(Body, extra="forbid"):
    name: str = Field(max_length=1024, description="A folder in `lora_dir`.")
    scaling: float = Field(default=1.0, description="Multiplies what it adds.")
    active: bool = Field(default=True, description="Apply it to requests that name no adapter.")


class AdapterUnload(AboutModel):
    skip_queue: bool = Field(default=False, description="Cancel running requests, rather than wait for them.")


class AdapterLoad(AdapterUnload, extra="forbid"):
    loras: list[AdapterOrder] = Field(max_length=MAX_LORAS, description="They replace those loaded.")


@router.get("/v1/loras", dependencies=ANY_KEY)
@router.get("/v1/lora/list", dependencies=ANY_KEY)
async def list_adapters(request: Request, model_name: NameInQuery = None) -> dict[str, object]:
    """For an admin, the folders of `lora_dir`, loaded or not. For others, the adapters that are loaded."""
    control: DaemonControl = request.app.state.control
    entry = _entry_meant(request.app.state.registry, model_name)
    cards = {adapter.name: _card(adapter.name, adapter) for adapter in _adapters(entry)}
    if is_admin(request):
        lora_dir = (entry.settings if entry else control.defaults).lora.lora_dir
        names = await asyncio.to_thread(list_lora_folders, lora_dir)
        cards = {name: _card(name, None) for name in names} | cards
    return {"object": "list", "data": list(cards.values())}


@router.get("/v1/lora", dependencies=ANY_KEY)
async def list_loaded_adapters(request: Request, model_name: NameInQuery = None) -> dict[str, object]:
    """A model's adapters. One that is not loaded has none."""
    entry = _entry_meant(request.app.state.registry, model_name)
    return {"object": "list", "data": [_card(adapter.name, adapter) for adapter in _adapters(entry)]}


@router.post("/v1/lora/load", dependencies=ADMIN_KEY, openapi_extra=describe_body(AdapterLoad))
async def load_adapters(request: Request) -> dict[str, object]:
    """Replaces a model's adapters by the sound ones of these. If there are none, nothing changes."""
    body = await parse_body(request, AdapterLoad)
    control: DaemonControl = request.app.state.control
    model_id = id_to_change(request.app.state.registry, body.model_name)
    if not body.loras:
        raise ApiError("loras is empty. To have no adapter, call /v1/lora/unload.", param="loras")
    choices: dict[str, LoraChoice] = {}
    reasons = {}
    for order in body.loras:
        if isinstance(choice := _choice_or_reason(order), str):
            reasons[order.name] = choice
        elif choices.setdefault(choice.name, choice) is not choice:
            raise ApiError(f"loras names {quoted(choice.name)} twice.", param="loras")
    reasons |= await control.load_adapters(model_id, list(choices.values()), skip_queue=body.skip_queue)
    return {
        "success": [name for name in choices if name not in reasons],
        "failure": list(reasons),
        "reasons": reasons,
    }


@router.post("/v1/lora/unload", dependencies=ADMIN_KEY, openapi_extra=describe_optional_body(AdapterUnload))
async def unload_adapters(request: Request) -> None:
    """Leaves a model with no adapter. Its workers keep running."""
    body = await parse_body(request, AdapterUnload)
    control: DaemonControl = request.app.state.control
    registry: ModelRegistry = request.app.state.registry
    if body.model_name or any(entry.adapter_names for entry in registry.entries()):
        await control.unload_adapters(id_to_change(registry, body.model_name), skip_queue=body.skip_queue)


def _choice_or_reason(order: AdapterOrder) -> LoraChoice | str:
    if (name := safe_relative_path(order.name)) is None:
        return "Name a folder inside lora_dir, with no leading / and no `..`."
    try:
        return LoraChoice(name=name, scaling=order.scaling, active=order.active)
    except ValidationError as error:
        problem = error.errors()[0]
        return f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}."


def _entry_meant(registry: ModelRegistry, name: str | None) -> ModelEntry | None:
    """Unlike `registry.current`, this finds a model that is between two sets of adapters."""
    return registry.find(name) if name else next((each for each in registry.entries() if each.replicas), None)


def _adapters(entry: ModelEntry | None) -> tuple[LoraAdapter, ...]:
    model = entry and (entry.model or next(reversed(entry.versions), None))
    return model.plan.spec.loras if model else ()


def _card(name: str, loaded: LoraAdapter | None) -> dict[str, object]:
    identity = {"id": name, "object": "lora", "created": int(time.time()), "owned_by": "gpuloom"}
    return identity | {
        "scaling": loaded.scaling if loaded else None,
        "active": bool(loaded and loaded.active),
    }
