"""Every route of this folder. They answer only while the config asks for them."""

from fastapi import APIRouter, Depends, Request

from endpoints.errors import ApiError
from endpoints.kobold import info_routes  # noqa: F401
from endpoints.kobold.generation_routes import extra_router, v1_router


async def _require_switched_on(request: Request) -> None:
    if not request.app.state.options.serves_kobold:
        raise ApiError("Kobold's routes are off. Add kobold to network.api_servers.", status=404)


router = APIRouter(prefix="/api", tags=["Kobold"], dependencies=[Depends(_require_switched_on)])
router.include_router(v1_router, prefix="/v1")
router.include_router(v1_router, prefix="/latest", include_in_schema=False)
router.include_router(extra_router, prefix="/extra")
