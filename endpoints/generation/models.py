"""Which model a route about "the" model means, on a server that may have several."""

from typing import Annotated, Any

from fastapi import Query
from pydantic import AliasChoices, Field

from backends.errors import ModelUnavailableError, UnknownModelError
from backends.serving.registry import ModelRegistry
from endpoints.http.body import Body, describe_body
from endpoints.http.errors import ApiError, quoted

NameInQuery = Annotated[str | None, Query(description="Unset: the first loaded model.")]


class AboutModel(Body):
    model_name: str | None = Field(
        default=None,
        max_length=1024,
        validation_alias=AliasChoices("model_name", "model"),
        description="Which model, on a server with several.",
    )


def describe_optional_body(kind: type[AboutModel]) -> dict[str, Any]:
    """On a server with one model, there is nothing to send."""
    return {"requestBody": describe_body(kind)["requestBody"] | {"required": False}}


def first_loaded_id(registry: ModelRegistry) -> str | None:
    return next((entry.id for entry in registry.entries() if entry.model), None)


def id_to_change(registry: ModelRegistry, name: str | None) -> str:
    """A change never guesses: the name must be a model's own, and may be left out only if there is one."""
    entries = registry.entries()
    if name:
        matches = [entry for entry in entries if name in (entry.id, *entry.aliases)]
        matches = matches or [entry for entry in entries if name == entry.settings.model_name]
        if not matches:
            known = ", ".join(entry.id for entry in entries) or "none"
            raise UnknownModelError(f"There is no model {quoted(name)}. This server has: {known}.")
    else:
        # One that is draining for a swap or for other adapters, or is restarting, is still loaded.
        matches = [entry for entry in entries if entry.model or entry.is_pending]
        matches = [entry for entry in matches if not entry.is_unloading] or matches
        # Unloading a failed model is how its owner gives up on it.
        matches = matches or [entry for entry in entries if entry.state == "failed"]
        if not matches:
            raise ModelUnavailableError("No model is loaded.")
    if len(matches) > 1:
        ids = ", ".join(entry.id for entry in matches)
        raise ApiError(f"Several models could be meant. Send one of {ids} as model_name.", param="model_name")
    return matches[0].id
