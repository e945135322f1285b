"""Lists and switches chat templates."""

import asyncio

from fastapi import APIRouter, Request
from pydantic import AliasChoices, Field

from backends.serving.registry import ModelRegistry
from endpoints.generation.control import DaemonControl
from endpoints.generation.models import AboutModel, NameInQuery, describe_optional_body, id_to_change
from endpoints.http.auth import ADMIN_KEY, ANY_KEY, is_admin
from endpoints.http.body import describe_body, parse_body
from loaders.tokenization.template_choice import list_templates

router = APIRouter()


class TemplateSwitch(AboutModel):
    prompt_template_name: str = Field(
        min_length=1, max_length=255, validation_alias=AliasChoices("prompt_template_name", "name")
    )


@router.get("/v1/templates", dependencies=ANY_KEY)
@router.get("/v1/template/list", dependencies=ANY_KEY)
async def list_template_names(request: Request, model_name: NameInQuery = None) -> dict[str, object]:
    """For an admin, the templates to choose from. For others, the one in use."""
    control: DaemonControl = request.app.state.control
    registry: ModelRegistry = request.app.state.registry
    if is_admin(request):
        names = await asyncio.to_thread(list_templates, control.folder / "templates")
    elif model_name or any(entry.model for entry in registry.entries()):
        template = registry.current(model_name or None).text.template
        names = [template.name] if template else []
    else:
        names = []
    return {"object": "list", "data": names}


@router.post("/v1/template/switch", dependencies=ADMIN_KEY, openapi_extra=describe_body(TemplateSwitch))
async def switch_template(request: Request) -> None:
    """Gives a model another chat template. Its workers keep running."""
    body = await parse_body(request, TemplateSwitch)
    await _set_template(request, body.model_name, body.prompt_template_name)


@router.post("/v1/template/unload", dependencies=ADMIN_KEY, openapi_extra=describe_optional_body(AboutModel))
async def unload_template(request: Request) -> None:
    """Leaves a model with no chat template, so that it takes completions only."""
    body = await parse_body(request, AboutModel)
    await _set_template(request, body.model_name, None)


async def _set_template(request: Request, model_name: str | None, template: str | None) -> None:
    control: DaemonControl = request.app.state.control
    await control.switch_template(id_to_change(request.app.state.registry, model_name), template)
