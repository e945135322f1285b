"""Describes a loaded model, as TabbyAPI's and llama.cpp's clients expect."""

import asyncio
from pathlib import PurePosixPath

from fastapi import APIRouter, Request

from backends.registry import ModelRegistry
from backends.served_model import ServedModel
from endpoints.admin.access import ANY_KEY
from endpoints.admin.targets import NameInQuery
from endpoints.auth import is_admin
from endpoints.control import Control
from endpoints.openai.model_routes import card, card_list
from loaders.folder_names import list_model_folders
from loaders.model.architecture import Architecture

router = APIRouter()


@router.get("/v1/model", dependencies=ANY_KEY)
async def describe_model(request: Request, model_name: NameInQuery = None) -> dict[str, object]:
    """A loaded model's card, with the limits that it was given."""
    registry: ModelRegistry = request.app.state.registry
    model = registry.current(model_name or None)
    template, architecture, created = (
        model.text.template,
        model.plan.architecture,
        registry.find(model.id).created,
    )
    draft_card = None
    if architecture.draft:
        draft_card = card(_draft_id(model), created) | {
            "parameters": _context_parameters(model, architecture.draft)
        }
    parameters = {
        **_context_parameters(model, architecture),
        "max_batch_size": model.plan.limits.max_batch_size,
        "chunk_size": model.plan.limits.chunk_size,
        "prompt_template": template.name if template else None,
        "prompt_template_content": template.source if template else None,
        "use_vision": False,
        "draft": draft_card,
    }
    return card(model.id, created) | {"parameters": parameters}


@router.get("/v1/model/draft/list", dependencies=ANY_KEY)
async def list_draft_models(request: Request) -> dict[str, object]:
    """The draft models that are loaded. An admin also sees the folders of `draft_model_dir`."""
    control: Control = request.app.state.control
    registry: ModelRegistry = request.app.state.registry
    models = filter(None, (entry.model for entry in registry.entries()))
    names = [_draft_id(model) for model in models if model.plan.architecture.draft]
    if is_admin(request):
        names += await asyncio.to_thread(list_model_folders, control.defaults.draft_model.draft_model_dir)
    return card_list(names)


@router.get("/props", dependencies=ANY_KEY)
async def describe_properties(request: Request, model_name: NameInQuery = None) -> dict[str, object]:
    """A loaded model's slots, template and context length, in llama.cpp's shape."""
    registry: ModelRegistry = request.app.state.registry
    model = registry.current(model_name or None)
    return {
        "total_slots": model.plan.limits.max_batch_size * len(model.plan.replicas),
        "chat_template": model.text.template.source if model.text.template else "",
        "default_generation_settings": {"n_ctx": model.max_seq_len},
    }


def _draft_id(model: ServedModel) -> str:
    return PurePosixPath(model.settings.draft_model.draft_model_name or "").name


def _context_parameters(model: ServedModel, architecture: Architecture) -> dict[str, object]:
    rope = architecture.rope
    return {
        "max_seq_len": model.max_seq_len,
        "cache_size": model.cache_tokens,
        "cache_mode": architecture.cache_format,
        "rope_scale": rope.factor if rope.rope_type == "linear" else rope.position_divisor,
        "rope_alpha": rope.alpha,
    }
