"""Describes, lists, loads and unloads the embedding model."""

import asyncio
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import AliasChoices, Field

from backends.errors import ModelUnavailableError
from backends.registry import ModelRegistry
from endpoints.admin.access import ADMIN_KEY, ANY_KEY
from endpoints.auth import is_admin
from endpoints.body import Body, describe_body, parse_body
from endpoints.control import Control
from endpoints.openai.model_routes import card, card_list
from loaders.folder_names import list_model_folders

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
        loading = registry.embedding.expected and f"{registry.embedding.id} is loading."
        raise ModelUnavailableError(loading or registry.embedding_error or _NONE_LOADED)
    return card(registry.embedder.model.id, registry.embedding.created)


@embedding_router.get("/v1/model/embedding/list", dependencies=ANY_KEY)
async def list_embedding_models(request: Request) -> dict[str, object]:
    """The one that is loaded. An admin also sees the folders of `embedding_model_dir`."""
    control: Control = request.app.state.control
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
    control: Control = request.app.state.control
    await control.load_embedding(body.embedding_model_name, body.embeddings_device or None)
    return {"model_type": "embedding_model", "module": 1, "modules": 1, "status": "finished"}


@embedding_router.post("/v1/model/embedding/unload", dependencies=ADMIN_KEY)
async def unload_embedding_model(request: Request) -> None:
    """Answers once the memory is back."""
    control: Control = request.app.state.control
    registry: ModelRegistry = request.app.state.registry
    if registry.embedding.id is None:
        raise ModelUnavailableError(_NONE_LOADED)
    await control.unload_embedding()
