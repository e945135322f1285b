"""Every route of this folder. Each asks for its own rank of key."""

from fastapi import APIRouter

from endpoints.admin.card_routes import router as card_router
from endpoints.admin.download_routes import router as download_router
from endpoints.admin.embedding_model_routes import embedding_router
from endpoints.admin.load_routes import load_router
from endpoints.admin.lora_routes import router as lora_router
from endpoints.admin.preset_routes import router as preset_router
from endpoints.admin.service_routes import service_router
from endpoints.admin.template_routes import router as template_router
from endpoints.admin.token_routes import router as token_router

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
