"""Lists the models that a request may name."""

import asyncio
import time
from collections import Counter

from fastapi import APIRouter, Request

from endpoints.generation.context import app_context
from endpoints.generation.models import model_card
from endpoints.http.auth import is_admin
from loaders.files.folder_names import list_model_folders

router = APIRouter()


@router.get("/v1/model/list", name="list_models_as_tabby")
@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, object]:
    """Lists every name that a request may give as `model`. An admin also sees what could be loaded."""
    created = await _listed_names(request)
    return {"object": "list", "data": [model_card(name, created[name]) for name in created]}


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> dict[str, object]:
    """Describes the model that serves a name."""
    if (created := (await _listed_names(request)).get(name)) is not None:
        return model_card(name, created)
    entry = app_context(request).registry.find(name)
    return model_card(entry.id, entry.created)


async def _listed_names(request: Request) -> dict[str, float]:
    """Maps each name to its creation time. Servable names come first, as many clients pick the first."""
    context = app_context(request)
    control, registry = context.control, context.registry
    defaults, for_admin, now = control.defaults, is_admin(request), time.time()
    folders = await asyncio.to_thread(list_model_folders, defaults.model_dir) if for_admin else []

    created = dict.fromkeys(defaults.dummy_model_names if defaults.use_dummy_models else (), now)
    available = [entry for entry in registry.entries() if entry.is_available]
    for entry in available:
        created |= dict.fromkeys((entry.id, *entry.aliases), entry.created)
    adapter_counts = Counter(name for entry in available for name in entry.adapter_names)
    for entry in available:
        names = (name if adapter_counts[name] == 1 else f"{entry.id}:{name}" for name in entry.adapter_names)
        created |= dict.fromkeys(names, entry.created)
    if registry.embedder:
        created.setdefault(registry.embedder.id, registry.embedding.created)
    for entry in registry.entries() if for_admin else ():
        created |= dict.fromkeys((entry.id, *entry.aliases), entry.created)
    return created | {name: now for name in folders if name not in created}
