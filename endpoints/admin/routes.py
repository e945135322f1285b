"""What this server is, and what the caller may do on it."""

from fastapi import APIRouter, Request

from endpoints.admin.download import router as download_router
from endpoints.admin.lora import router as lora_router
from endpoints.admin.models import embedding_router, load_router
from endpoints.admin.models import router as card_router
from endpoints.admin.presets import router as preset_router
from endpoints.admin.templates import router as template_router
from endpoints.admin.tokens import router as token_router
from endpoints.http.auth import ANY_KEY, is_admin

service_router = APIRouter()


@service_router.get("/.well-known/serviceinfo")
async def describe_service(request: Request) -> dict[str, object]:
    """The APIs that this server speaks, for clients that discover them."""
    common = {"documentation": "/docs", "version": 1}
    apis = {"openai": {"name": "OpenAI API", "relative_url": "/v1", **common}}
    if request.app.state.options.serves_kobold:
        apis["koboldai"] = {"name": "KoboldAI API", "relative_url": "/api", **common}
    return {
        "version": 0.1,
        "software": {"name": "gpuloom", "repository": None, "homepage": None},
        "api": apis,
    }


@service_router.get("/v1/auth/permission", dependencies=ANY_KEY)
async def get_permission(request: Request) -> dict[str, str]:
    """The rank of the key that was sent: `admin` or `api`."""
    return {"permission": "admin" if is_admin(request) else "api"}


router = APIRouter(tags=["admin and TabbyAPI"])
router.include_router(service_router)
router.include_router(card_router)
router.include_router(load_router)
router.include_router(token_router)
router.include_router(template_router)
router.include_router(preset_router)
router.include_router(download_router)
router.include_router(lora_router)
router.include_router(embedding_router)
