"""The route that Prometheus scrapes."""

from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest

router = APIRouter()

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"  # the one that every Prometheus reads


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Latency, tokens, queues, caches and cards, in Prometheus' text format."""
    # On the event loop, where all that it reads is written, so that the figures are of one instant.
    return Response(generate_latest(request.app.state.metrics), media_type=_TEXT_FORMAT)
