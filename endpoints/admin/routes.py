"""Every route of this folder. Each asks for its own rank of key."""

from fastapi import APIRouter

from endpoints.admin import (
    card_routes,
    download_routes,
    embedding_model_routes,
    load_routes,
    lora_routes,
    preset_routes,
    service_routes,
    template_routes,
    token_routes,
)

router = APIRouter(tags=["admin and TabbyAPI"])
router.include_router(service_routes.router)
router.include_router(card_routes.router)
router.include_router(load_routes.router)
router.include_router(token_routes.router)
router.include_router(template_routes.router)
router.include_router(preset_routes.router)
router.include_router(download_routes.router)
router.include_router(lora_routes.router)
router.include_router(embedding_model_routes.router)
