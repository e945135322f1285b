"""The list of models."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable

from fastapi import APIRouter, Request

from backends.serving.registry import ModelRegistry
from endpoints.generation.control import DaemonControl
from endpoints.http.auth import is_admin
from loaders.files.folder_names import list_model_folders

router = APIRouter()


@router.get("/v1/model/list", name="list_models_as_tabby")
@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, object]:
    """Every name that a request may give as `model`. An admin also sees what could be loaded."""
    created = await _listed_names(request)
    return {"object": "list", "data": [card(name, created[name]) for name in created]}


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> dict[str, object]:
    """The model that answers to a name."""
    if (created := (await _listed_names(request)).get(name)) is not None:
        return card(name, created)
    registry: ModelRegistry = request.app.state.registry
    entry = registry.find(name)
    return card(entry.id, entry.created)


def card(name: str, created: float) -> dict[str, object]:
    identity = {"id": name, "object": "model", "created": int(created), "owned_by": "gpuloom"}
    return identity | {"logging": None, "parameters": None}


def card_list(names: Iterable[str]) -> dict[str, object]:
    return {"object": "list", "data": [card(name, time.time()) for name in dict.fromkeys(names)]}


async def _listed_names(request: Request) -> dict[str, float]:
    """Each with the time of its creation. Those that answer come first, as many clients take the first."""
    control: DaemonControl = request.app.state.control
    registry: ModelRegistry = request.app.state.registry
    defaults, for_admin, now = control.defaults, is_admin(request), time.time()
    folders = await asyncio.to_thread(list_model_folders, defaults.model_dir) if for_admin else []

    created = dict.fromkeys(defaults.dummy_model_names if defaults.use_dummy_models else (), now)
    offered = [entry for entry in registry.entries() if entry.is_available]
    for entry in offered:
        created |= dict.fromkeys((entry.id, *entry.aliases), entry.created)
    holders = Counter(name for entry in offered for name in entry.adapter_names)
    for entry in offered:
        names = (name if holders[name] == 1 else f"{entry.id}:{name}" for name in entry.adapter_names)
        created |= dict.fromkeys(names, entry.created)
    if registry.embedder:
        created.setdefault(registry.embedder.model.id, registry.embedding.created)
    for entry in registry.entries() if for_admin else ():
        created |= dict.fromkeys((entry.id, *entry.aliases), entry.created)
    return created | {name: now for name in folders if name not in created}
