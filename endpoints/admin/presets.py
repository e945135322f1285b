"""Lists and switches the sampler preset."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field

from endpoints.generation.context import app_context
from endpoints.http.auth import ADMIN_KEY, ANY_KEY, is_admin
from endpoints.http.body import Body, describe_body, parse_body
from endpoints.http.errors import ApiError

router = APIRouter()


class PresetSwitchBody(Body):
    preset: str = Field(default="", description="A preset by name. It wins over `overrides`.")
    overrides: dict[str, Any] = Field(default={}, examples=[{"top_p": {"override": 0.9, "force": True}}])


@router.get("/v1/sampling/overrides", dependencies=ANY_KEY)
@router.get("/v1/sampling/override/list", dependencies=ANY_KEY)
async def list_presets(request: Request) -> dict[str, object]:
    """Returns the active overrides. An admin also sees the available presets."""
    presets = app_context(request).presets
    active = presets.active
    return {
        "selected_preset": active.name,
        "overrides": {name: entry.model_dump(exclude_unset=True) for name, entry in active.overrides.items()},
        "presets": await asyncio.to_thread(presets.names) if is_admin(request) else [],
    }


@router.post(
    "/v1/sampling/override/switch", dependencies=ADMIN_KEY, openapi_extra=describe_body(PresetSwitchBody)
)
async def switch_preset(request: Request) -> None:
    """Activates a preset or the given values, until `sampling.override_preset` changes in the config."""
    body = await parse_body(request, PresetSwitchBody)
    if not (body.preset or body.overrides):
        raise ApiError("Send preset, with a name, or overrides, with values.", param="preset")
    await _switch(request, body.preset or body.overrides)


@router.post("/v1/sampling/override/unload", dependencies=ADMIN_KEY)
async def unload_preset(request: Request) -> None:
    """Deactivates the preset, until `sampling.override_preset` changes in the config."""
    await _switch(request, {})


async def _switch(request: Request, choice: str | dict[str, Any]) -> None:
    context = app_context(request)
    models = [entry.model for entry in context.registry.entries() if entry.model]
    await asyncio.to_thread(context.presets.switch, choice, models)
