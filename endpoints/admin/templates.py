"""Lists and switches chat templates."""

import asyncio

from fastapi import APIRouter, Request
from pydantic import AliasChoices, Field

from endpoints.generation.access import ModelAccess
from endpoints.generation.context import app_context
from endpoints.generation.models import (
    ModelNameQuery,
    ModelSelector,
    describe_optional_body,
    resolve_model_id,
)
from endpoints.http.auth import ADMIN_KEY, ANY_KEY, is_admin
from endpoints.http.body import describe_body, parse_body
from loaders.tokenization.template_choice import list_templates

router = APIRouter()


class TemplateSwitchBody(ModelSelector):
    prompt_template_name: str = Field(
        min_length=1, max_length=255, validation_alias=AliasChoices("prompt_template_name", "name")
    )


@router.get("/v1/templates", dependencies=ANY_KEY)
@router.get("/v1/template/list", dependencies=ANY_KEY)
async def list_template_names(request: Request, model_name: ModelNameQuery = None) -> dict[str, object]:
    """Lists the available templates for an admin, and the one in use for other callers."""
    control, access = app_context(request).control, ModelAccess(request)
    if is_admin(request):
        names = await asyncio.to_thread(list_templates, control.folder / "templates")
    elif model_name or access.first_loaded_id():
        template = access.current(model_name).text.template
        names = [template.name] if template else []
    else:
        names = []
    return {"object": "list", "data": names}


@router.post("/v1/template/switch", dependencies=ADMIN_KEY, openapi_extra=describe_body(TemplateSwitchBody))
async def switch_template(request: Request) -> None:
    """Changes a model's chat template. Its workers keep running."""
    body = await parse_body(request, TemplateSwitchBody)
    await _set_template(request, body.model_name, body.prompt_template_name)


@router.post(
    "/v1/template/unload", dependencies=ADMIN_KEY, openapi_extra=describe_optional_body(ModelSelector)
)
async def unload_template(request: Request) -> None:
    """Removes a model's chat template, so that it serves only text completions."""
    body = await parse_body(request, ModelSelector)
    await _set_template(request, body.model_name, None)


async def _set_template(request: Request, model_name: str | None, template: str | None) -> None:
    context = app_context(request)
    await context.control.switch_template(resolve_model_id(context.registry, model_name), template)
