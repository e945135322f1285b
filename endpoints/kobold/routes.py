"""Every route of this folder. They answer only while the config asks for them."""

from fastapi import APIRouter, Depends, Request

from endpoints.errors import ApiError
from endpoints.kobold import generation_routes, info_routes


async def _require_switched_on(request: Request) -> None:
    if not request.app.state.options.serves_kobold:
        raise ApiError("Kobold's routes are off. Add kobold to network.api_servers.", status=404)


router = APIRouter(prefix="/api", tags=["Kobold"], dependencies=[Depends(_require_switched_on)])
for _routes in (generation_routes, info_routes):
    router.include_router(_routes.router, prefix="/v1")
    router.include_router(_routes.router, prefix="/latest", include_in_schema=False)
    router.include_router(_routes.extra_router, prefix="/extra")
