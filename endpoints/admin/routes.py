"""Combines the admin routers, and describes the server. Each route declares the key that it needs."""

from fastapi import APIRouter, Request

from endpoints.admin.download import router as download_router
from endpoints.admin.lora import router as lora_router
from endpoints.admin.models import router as model_router
from endpoints.admin.presets import router as preset_router
from endpoints.admin.templates import router as template_router
from endpoints.admin.tokens import router as token_router
from endpoints.generation.context import app_context
from endpoints.http.auth import ANY_KEY, is_admin

router = APIRouter(tags=["admin and TabbyAPI"])


@router.get("/.well-known/serviceinfo")
async def describe_service(request: Request) -> dict[str, object]:
    """Lists the APIs that this server implements, for service discovery."""
    common = {"documentation": "/docs", "version": 1}
    apis = {"openai": {"name": "OpenAI API", "relative_url": "/v1", **common}}
    if app_context(request).options.serves_kobold:
        apis["koboldai"] = {"name": "KoboldAI API", "relative_url": "/api", **common}
    return {
        "version": 0.1,
        "software": {"name": "gpuloom", "repository": None, "homepage": None},
        "api": apis,
    }


@router.get("/v1/auth/permission", dependencies=ANY_KEY)
async def get_permission(request: Request) -> dict[str, str]:
    """Returns the permission of the key that was sent: `admin` or `api`."""
    return {"permission": "admin" if is_admin(request) else "api"}


router.include_router(model_router)
router.include_router(token_router)
router.include_router(template_router)
router.include_router(preset_router)
router.include_router(download_router)
router.include_router(lora_router)
