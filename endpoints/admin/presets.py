"""Lists and switches the sampler preset."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field

from backends.serving.registry import ModelRegistry
from endpoints.generation.parameters import GenerationParameters
from endpoints.generation.presets import Preset, Presets, apply_overrides
from endpoints.generation.tokens import check_vocabulary
from endpoints.http.auth import ADMIN_KEY, ANY_KEY, is_admin
from endpoints.http.body import Body, describe_body, parse_body, validate
from endpoints.http.errors import ApiError

router = APIRouter()


class PresetSwitch(Body):
    preset: str = Field(default="", description="A preset by name. It wins over `overrides`.")
    overrides: dict[str, Any] = Field(default={}, examples=[{"top_p": {"override": 0.9, "force": True}}])


@router.get("/v1/sampling/overrides", dependencies=ANY_KEY)
@router.get("/v1/sampling/override/list", dependencies=ANY_KEY)
async def list_presets(request: Request) -> dict[str, object]:
    """The values in force, and for an admin the presets to choose from."""
    presets: Presets = request.app.state.presets
    active = presets.active
    return {
        "selected_preset": active.name,
        "overrides": {name: entry.model_dump(exclude_unset=True) for name, entry in active.overrides.items()},
        "presets": await asyncio.to_thread(presets.names) if is_admin(request) else [],
    }


@router.post(
    "/v1/sampling/override/switch", dependencies=ADMIN_KEY, openapi_extra=describe_body(PresetSwitch)
)
async def switch_preset(request: Request) -> None:
    """Use a preset, or the values given, until `sampling.override_preset` changes in the config."""
    body = await parse_body(request, PresetSwitch)
    if not (body.preset or body.overrides):
        raise ApiError("Send preset, with a name, or overrides, with values.", param="preset")
    await _switch(request, body.preset or body.overrides)


@router.post("/v1/sampling/override/unload", dependencies=ADMIN_KEY)
async def unload_preset(request: Request) -> None:
    """Use no preset, until `sampling.override_preset` changes in the config."""
    await _switch(request, {})


async def _switch(request: Request, choice: str | dict[str, Any]) -> None:
    presets: Presets = request.app.state.presets
    registry: ModelRegistry = request.app.state.registry
    models = [entry.model for entry in registry.entries() if entry.model]

    def check_token_ids(preset: Preset) -> None:
        parameters = validate(GenerationParameters, apply_overrides(preset.overrides, {}))
        for model in models:
            check_vocabulary(parameters.logit_bias, model, "logit_bias")
            check_vocabulary(parameters.banned_tokens, model, "banned_tokens")
            check_vocabulary(parameters.allowed_tokens, model, "allowed_tokens")
            check_vocabulary([stop for stop in parameters.stop if isinstance(stop, int)], model, "stop")

    await asyncio.to_thread(presets.switch, choice, check_token_ids)
