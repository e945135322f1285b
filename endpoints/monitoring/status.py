"""Routes that tell how the daemon is doing."""

from dataclasses import asdict
from datetime import UTC, datetime

from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse

from backends.serving.registry import ModelRegistry
from endpoints.generation.control import DaemonControl
from endpoints.http.auth import require_admin_key
from endpoints.monitoring.descriptions import describe_devices, describe_embedding, describe_model

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> JSONResponse:
    """200 while the daemon works; 503 while a model that should serve cannot."""
    registry: ModelRegistry = request.app.state.registry
    now = datetime.now(UTC).isoformat(timespec="seconds")
    issues = [{"time": now, "description": problem} for problem in registry.problems()]
    return JSONResponse(
        {"status": "unhealthy" if issues else "healthy", "issues": issues}, 503 if issues else 200
    )


@router.get("/ready")
async def ready(request: Request) -> JSONResponse:
    """200 once every start-up model serves; 503 until then."""
    registry: ModelRegistry = request.app.state.registry
    return JSONResponse({"ready": registry.ready}, 200 if registry.ready else 503)


@router.get("/v1/status", dependencies=[Depends(require_admin_key)])
async def status(request: Request) -> JSONResponse:
    """Each model's state, plan, bottleneck and workers, and each device's memory. Needs the admin key."""
    registry: ModelRegistry = request.app.state.registry
    control: DaemonControl = request.app.state.control
    models = [describe_model(entry, registry.cards) for entry in registry.entries()]
    return JSONResponse(
        {
            "config": asdict(control.config_status),
            "models": models,
            "embedding": describe_embedding(registry),
            "devices": [asdict(device) for device in describe_devices(registry)],
        }
    )
