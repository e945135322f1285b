"""Loads, plans and unloads models, and reads the config again."""

import asyncio
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field

from backends.errors import ModelUnavailableError
from endpoints.admin.access import ADMIN_KEY
from endpoints.admin.targets import AboutModel, describe_optional_body, id_to_change
from endpoints.attended_response import AttendedResponse, EventStream, event
from endpoints.body import Body, describe_body, parse_body
from endpoints.control import Control, Load
from endpoints.options import HttpOptions
from loaders.planning.report import plan_json

load_router = APIRouter(dependencies=ADMIN_KEY)

_PROGRESS_INTERVAL_S = 0.1


class LoadBody(Body):
    """Also takes every key of the config's `model:` section, with the same meaning."""

    model_config = ConfigDict(extra="allow")

    model_name: str | None = Field(
        default=None, description="Required: a folder in `model_dir`, or a model of the config."
    )
    keep_others: bool = Field(default=False, description="Add the model, rather than replace the others.")
    skip_queue: bool = Field(default=False, description="Cancel running requests, rather than wait for them.")

    @property
    def model_keys(self) -> dict[str, Any]:
        return {"model_name": self.model_name, **(self.model_extra or {})}


class UnloadBody(AboutModel):
    model_config = ConfigDict(extra="forbid")  # under a misspelt model_name, the wrong model could go

    skip_queue: bool = Field(default=False, description="Cancel running requests, rather than wait for them.")


@load_router.post("/v1/model/load", openapi_extra=describe_body(LoadBody))
async def load_model(request: Request) -> Response:
    """Answers with server-sent progress events. The last says `finished`, once the model serves."""
    body = await parse_body(request, LoadBody)
    control: Control = request.app.state.control
    options: HttpOptions = request.app.state.options
    load = await control.load(body.model_keys, keep_others=body.keep_others, skip_queue=body.skip_queue)
    return AttendedResponse(lambda stream: _report(load, stream), options.sse_ping_interval_s)


@load_router.post("/v1/model/plan", openapi_extra=describe_body(LoadBody))
async def plan_model(request: Request) -> dict[str, Any]:
    """What the same body would lead to at /v1/model/load. Nothing is changed."""
    body = await parse_body(request, LoadBody)
    control: Control = request.app.state.control
    plan, warnings = await control.plan(body.model_keys, keep_others=body.keep_others)
    return plan_json(plan) | {"warnings": warnings}


@load_router.post("/v1/model/unload", openapi_extra=describe_optional_body(UnloadBody))
async def unload_model(request: Request) -> None:
    """Answers once the memory is back."""
    body = await parse_body(request, UnloadBody)
    control: Control = request.app.state.control
    model_id = id_to_change(request.app.state.registry, body.model_name)
    await control.unload(model_id, skip_queue=body.skip_queue)


@load_router.post("/v1/config/reload")
async def reload_config(request: Request) -> dict[str, object]:
    """Reads the config now, and answers once it is in force. A bad file is a 400 and changes nothing."""
    control: Control = request.app.state.control
    reloaded = await control.reload()
    return {"warnings": reloaded.warnings, "restart_needed": reloaded.restart_needed}


async def _report(load: Load, stream: EventStream) -> bytes:
    """Each module is counted once and in order, as clients move their bar by one for each event."""
    await stream.open()
    sizes: dict[str, int] = {}
    sent = 0
    # Unlike awaiting the outcome itself, `wait` leaves it running when this is cancelled.
    while True:
        await asyncio.wait([load.outcome], timeout=_PROGRESS_INTERVAL_S)
        if load.outcome.cancelled():
            raise ModelUnavailableError(
                f"The load of {load.model_id} was given up, as the server is stopping."
            )
        done, planned = load.progress()
        sizes = sizes if any(sizes.values()) else planned
        if has_ended := load.outcome.done():
            load.outcome.result()
        *steps, last = _steps(sizes)
        # The draft's `finished` is a step of its own, which no module stands for.
        due = len(steps) if has_ended else done + (0 < sizes.get("draft", 0) < done)
        for step in steps[sent:due]:
            await stream.write(_progress(step, () if sent else load.warnings))
            sent += 1
        if has_ended:
            return _progress(last, load.warnings)


def _steps(sizes: dict[str, int]) -> list[dict[str, object]]:
    steps: list[dict[str, object]] = []
    for part, size in sizes.items():
        counts = [*((module, "processing") for module in range(1, size + 1)), (size or 1, "finished")]
        steps += [
            {"model_type": part, "module": module, "modules": size or 1, "status": status}
            for module, status in counts
        ]
    return steps


def _progress(step: dict[str, object], warnings: tuple[str, ...]) -> bytes:
    return event(msgspec.json.encode({**step, "warnings": warnings} if warnings else step))
