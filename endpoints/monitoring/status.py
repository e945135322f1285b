"""The health, readiness and status routes."""

from dataclasses import asdict
from datetime import UTC, datetime

from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse

from endpoints.generation.access import unknown_model_warnings
from endpoints.generation.context import app_context
from endpoints.http.auth import require_admin_key
from endpoints.monitoring.descriptions import (
    describe_devices,
    describe_embedding,
    describe_host,
    describe_model,
)
from loaders.version import VERSION

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> JSONResponse:
    """Returns 200, or 503 while a model that should be serving is not."""
    registry = app_context(request).registry
    now = datetime.now(UTC).isoformat(timespec="seconds")
    issues = [{"time": now, "description": problem} for problem in registry.problems()]
    return JSONResponse(
        {"status": "unhealthy" if issues else "healthy", "issues": issues}, 503 if issues else 200
    )


@router.get("/ready")
async def ready(request: Request) -> JSONResponse:
    """Returns 200 once every start-up model serves, and 503 until then."""
    registry = app_context(request).registry
    return JSONResponse({"ready": registry.ready}, 200 if registry.ready else 503)


@router.get("/v1/status", dependencies=[Depends(require_admin_key)])
async def status(request: Request) -> JSONResponse:
    """Returns each model's state, plan, bottleneck and workers, each device's memory, and usage by key."""
    context = app_context(request)
    control, registry = context.control, context.registry
    models = [describe_model(entry, registry.cards) for entry in registry.listed_entries()]
    config = asdict(control.config_status)
    config["warnings"] = [*config["warnings"], *unknown_model_warnings(context)]
    return JSONResponse(
        {
            "version": VERSION,
            "started_at": context.started_at.isoformat(timespec="microseconds"),
            "revision": control.revision,
            "config": config,
            "models": models,
            "embedding": registry.embedding and describe_embedding(registry.embedding),
            "failed_loads": [{"id": name, "error": error} for name, error in control.failed_loads.items()],
            "devices": [asdict(device) for device in describe_devices(registry)],
            "host": describe_host(registry),
            "usage": {name: asdict(usage) for name, usage in context.callers.usage.items()},
        }
    )
