"""Chooses the embedding model or reranker that serves a request, and the prompt that the request asks for."""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from backends.errors import UnknownModelError
from backends.serving.encoder_model import ServedEncoder
from endpoints.generation.access import ModelAccess
from endpoints.generation.context import AppContext
from endpoints.http.errors import ApiError, quoted
from loaders.files.folder_names import abbreviate
from loaders.settings.model import Task
from loaders.sources.encoder import find_on_disk

# Maps the input types of Cohere, Voyage and NVIDIA to prompt names, in sentence-transformers' order.
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_PROMPTS_OF_INPUT_TYPE = {
    **dict.fromkeys(("query", "search_query"), ("query",)),
    **dict.fromkeys(("document", "search_document", "passage"), _DOCUMENT_PROMPTS),
}


async def choose_encoder(
    context: AppContext, access: ModelAccess, name: str | None, task: Task
) -> ServedEncoder | None:
    """Clients send hosted models' names by default, so a name that means nothing here gets the first model.

    Returns None if the server has no model of this task.
    """
    await access.wait_for_tasks(name)
    is_known = context.registry.encoders_named(name) or (
        task == "rerank" and names_language_model(context, name)
    )
    if name and not is_known:
        with access.hiding_other_models(name):
            name = await _served_name(context, name, task)
    return await access.find_encoder(name, task)


def names_language_model(context: AppContext, name: str | None) -> bool:
    """Other routes serve a single model under any name, but here the name must be its own."""
    registry = context.registry
    if registry.embedding and registry.embedding.task == "embed" and name == registry.embedding.id:
        return False
    return any(name in (entry.id, *entry.aliases) for entry in registry.entries())


async def _served_name(context: AppContext, name: str, task: Task) -> str | None:
    """Another model's vectors or scores would be wrong, so a model that is only on disk is a 404."""
    registry, control = context.registry, context.control
    model_dirs = (control.embedding_defaults.embedding_model_dir, control.defaults.model_dir)
    served = {
        entry.settings.model_dir / str(entry.settings.model_name): entry.id for entry in registry.encoders()
    }
    short_name = PurePosixPath(name).name
    is_short_name_served = any(entry.task == task for entry in registry.encoders_named(short_name))

    def look() -> str | None:
        folder = find_on_disk(name, model_dirs, in_hub_cache=not is_short_name_served)
        if folder is None:
            return short_name if is_short_name_served else None
        if (model_id := _id_at(folder, served)) is None:
            raise UnknownModelError(
                f"{quoted(name)} is on this machine, but is not served. {registry.describe_encoders(task)} "
                "Add it under `models:` in the config, or call /v1/model/load."
            )
        return model_id

    # With no model of the task, the route's own error says how to get one.
    return await asyncio.to_thread(look) if any(entry.task == task for entry in registry.encoders()) else None


def _id_at(folder: Path, served: Mapping[Path, str]) -> str | None:
    real = os.path.realpath(folder)
    return next((model_id for path, model_id in served.items() if os.path.realpath(path) == real), None)


def choose_prompt(
    model_id: str, prompts: Mapping[str, str], prompt_name: str | None, input_type: str | None
) -> str | None:
    """`input_type` is a hint, since many models have no prompts. None leaves the model's default."""
    if prompt_name is not None:
        # sentence-transformers gives every model these two, which are empty unless its folder has them.
        known = {"query": "", "document": "", **prompts}
        if prompt_name not in known:
            problem = (
                f"prompt_name is {quoted(prompt_name)}, but {model_id} has only: {abbreviate(list(known))}."
            )
            raise ApiError(problem, param="prompt_name", code="invalid_value")
        return known[prompt_name]
    if input_type is None:
        return None
    by_name = {name.lower(): prompt for name, prompt in prompts.items() if prompt}
    names = _PROMPTS_OF_INPUT_TYPE.get(input_type.lower(), (input_type.lower(),))
    return next((by_name[name] for name in names if name in by_name), None)
