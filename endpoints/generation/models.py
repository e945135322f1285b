"""Selects the model that a route refers to on a server with several, and builds model cards."""

import time
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any

from fastapi import Query, Request
from pydantic import AliasChoices, Field

from backends.errors import ModelUnavailableError, UnknownModelError
from backends.serving.entry import ModelEntry
from backends.serving.language_model import ServedModel
from backends.serving.registry import ModelRegistry
from endpoints.generation.access import ModelAccess
from endpoints.http.body import Body, describe_body
from endpoints.http.errors import ApiError, quoted

ModelNameQuery = Annotated[str | None, Query(description="Unset: the first loaded model.")]


class ModelSelector(Body):
    model_name: str | None = Field(
        default=None,
        max_length=1024,
        validation_alias=AliasChoices("model_name", "model"),
        description="Which model, on a server with several.",
    )


def describe_optional_body(kind: type[ModelSelector]) -> dict[str, Any]:
    """Like `describe_body`, for a body that a server with one model does not need."""
    return {"requestBody": describe_body(kind)["requestBody"] | {"required": False}}


def use_model(request: Request, name: str | None) -> AbstractAsyncContextManager[ServedModel]:
    """Clients count tokens before each prompt, so this waits through a swap as the prompt itself would."""
    access = ModelAccess(request)
    return access.use(name or access.first_loaded_id())


def resolve_model_id(registry: ModelRegistry, name: str | None) -> str:
    """A change never guesses: the name must match exactly, and is optional only if there is one model."""
    entries = registry.listed_entries() if name else registry.entries() or registry.listed_entries()
    if name:
        matches = [entry for entry in entries if name in (entry.id, *entry.aliases)]
        matches = matches or [entry for entry in entries if name == entry.settings.model_name]
        if not matches:
            known = ", ".join(entry.id for entry in entries) or "none"
            raise UnknownModelError(f"There is no model {quoted(name)}. This server has: {known}.")
    else:
        # A model that is draining for a swap or a LoRA change, or is restarting, still counts as loaded.
        matches = [entry for entry in entries if entry.is_serving or entry.is_pending]
        matches = [entry for entry in matches if not entry.is_unloading] or matches
        # A failed model can be unloaded to stop its restarts, and a draining one to cut its drain short.
        matches = matches or [entry for entry in entries if entry.state in ("failed", "draining")]
        if not matches:
            raise ModelUnavailableError("No model is loaded.")
    if len(matches) > 1:
        ids = ", ".join(entry.id for entry in matches)
        raise ApiError(f"Several models could be meant. Send one of {ids} as model_name.", param="model_name")
    return matches[0].id


def reads_images(entry: ModelEntry) -> bool:
    """Before a model is loaded, this is what its config asks for."""
    return entry.model.vision is not None if entry.model else entry.settings.vision


def model_card(name: str, created: float) -> dict[str, object]:
    identity = {"id": name, "object": "model", "created": int(created), "owned_by": "gpuloom"}
    return identity | {"logging": None, "parameters": None}


def model_card_list(names: Iterable[str]) -> dict[str, object]:
    return {"object": "list", "data": [model_card(name, time.time()) for name in dict.fromkeys(names)]}
