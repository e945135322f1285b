"""Lists the models that a request may name."""

import asyncio
import time
from collections import Counter
from datetime import UTC, datetime

from fastapi import APIRouter, Request

from backends.serving.entry import ModelEntry
from endpoints.generation.access import ModelAccess
from endpoints.generation.context import app_context
from endpoints.generation.models import model_card, reads_images
from endpoints.http.auth import is_admin
from loaders.files.folder_names import list_model_folders

router = APIRouter()

_CONTEXT_LENGTH_NAMES = ("max_model_len", "context_length", "context_window", "max_input_tokens")


@router.get("/v1/model/list", name="list_models_as_tabby")
@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, object]:
    """Lists every name that a request may give as `model`. An admin also sees what could be loaded."""
    created = await _listed_names(request)
    listing: dict[str, object] = {
        "object": "list",
        "data": [_card(request, *item) for item in created.items()],
    }
    if _is_for_anthropic(request):
        first_id, last_id = next(iter(created), None), next(reversed(created), None)
        listing |= {"has_more": False, "first_id": first_id, "last_id": last_id}
    return listing


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> dict[str, object]:
    """Describes the model that serves a name."""
    if (created := (await _listed_names(request)).get(name)) is not None:
        return _card(request, name, created)
    access = ModelAccess(request)
    access.check(entry := access.find(name))
    return _card(request, entry.id, entry.created)


def _card(request: Request, name: str, created: float) -> dict[str, object]:
    """Clients have no common name for the context length or for vision, so they are given under several."""
    card, entry = model_card(name, created), _find_entry(request, name)
    # Before a model is loaded, its context length is known only if the config states it.
    if tokens := entry and (entry.model or entry.settings).max_seq_len:
        card |= dict.fromkeys(_CONTEXT_LENGTH_NAMES, tokens)
    if entry:
        inputs = ["text", "image"] if reads_images(entry) else ["text"]
        card["architecture"] = {"input_modalities": inputs, "output_modalities": ["text"]}
    if _is_for_anthropic(request):
        created_at = datetime.fromtimestamp(int(created), UTC).isoformat()
        card |= {"type": "model", "display_name": name, "created_at": created_at, "lifecycle": "active"}
        card |= {"max_input_tokens": tokens, "max_tokens": tokens}
    elif entry:
        card["capabilities"] = {"vision": reads_images(entry)}
    return card


def _is_for_anthropic(request: Request) -> bool:
    return "anthropic-version" in request.headers


def _find_entry(request: Request, name: str) -> ModelEntry | None:
    for entry in app_context(request).registry.entries():
        adapters = (prefix + adapter for adapter in entry.adapter_names for prefix in ("", f"{entry.id}:"))
        if name in (entry.id, *entry.aliases, *adapters):
            return entry
    return None


async def _listed_names(request: Request) -> dict[str, float]:
    """Maps each name to its creation time. Servable names come first, as many clients pick the first."""
    context = app_context(request)
    control, registry = context.control, context.registry
    access = ModelAccess(request)
    defaults, for_admin, now = control.defaults, is_admin(request), time.time()
    folders = await asyncio.to_thread(list_model_folders, defaults.model_dir) if for_admin else []

    serves_dummies = defaults.use_dummy_models and (access.entries() or not registry.entries())
    created = dict.fromkeys(defaults.dummy_model_names if serves_dummies else (), now)
    available = [entry for entry in registry.entries() if entry.is_available]
    for entry in filter(access.allows, available):
        created |= dict.fromkeys((entry.id, *entry.aliases), entry.created)
    adapter_counts = Counter(name for entry in available for name in entry.adapter_names)
    for entry in available:
        names = (name if adapter_counts[name] == 1 else f"{entry.id}:{name}" for name in entry.adapter_names)
        created |= {name: entry.created for name in names if access.allows(entry, name)}
    for entry in filter(lambda entry: entry.is_available, access.encoders()):
        created |= {name: entry.created for name in (entry.id, *entry.aliases) if name not in created}
    for entry in filter(access.allows, registry.listed_entries()) if for_admin else ():
        created |= dict.fromkeys((entry.id, *entry.aliases), entry.created)
    return created | {
        name: now for name in folders if name not in created and access.record.caller.may_use([name])
    }
