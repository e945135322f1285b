"""Puts the routes together."""

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from backends.registry import ModelRegistry
from endpoints import health
from endpoints.admin import routes as admin_routes
from endpoints.admin.inline import InlineLoads
from endpoints.auth import Keys, require_key
from endpoints.body_budget import BodyBudget
from endpoints.errors import answer_error
from endpoints.failures import CatchFailures
from endpoints.kobold import routes as kobold_routes
from endpoints.kobold.progress import ProgressBoard
from endpoints.metrics import routes as metrics_routes
from endpoints.metrics.collector import make_metrics
from endpoints.offload import Offload
from endpoints.openai import embedding_routes, generation_routes, model_routes
from endpoints.options import HttpOptions
from endpoints.origins import CrossOrigin
from endpoints.page import routes as page_routes
from endpoints.request_log import RequestLog
from loaders.errors import GpuloomError

__all__ = ["HttpOptions", "create_app"]


def create_app(registry: ModelRegistry, keys: Keys | None, options: HttpOptions) -> FastAPI:
    """With no `keys`, every caller is an admin.

    Each request reads `app.state.keys` and `app.state.options` afresh, so both may be replaced while serving.
    """
    app = FastAPI(title="gpuloom", version="1")
    app.state.registry = registry
    app.state.keys = keys
    app.state.options = options
    app.state.metrics = make_metrics(registry)
    app.state.offload = Offload()
    app.state.presets = None
    app.state.inline_loads = InlineLoads()
    app.state.embeddings = embedding_routes.EmbeddingState()
    app.state.kobold_progress = ProgressBoard()

    # HTTPBearer checks nothing here: it gives the /docs page its field for a key.
    needs_key = [Depends(HTTPBearer(auto_error=False)), Depends(require_key)]
    app.include_router(generation_routes.router, dependencies=needs_key)
    app.include_router(embedding_routes.router, dependencies=needs_key)
    app.include_router(model_routes.router, dependencies=needs_key)
    app.include_router(admin_routes.router)
    app.include_router(kobold_routes.router)
    app.include_router(health.router)
    app.include_router(metrics_routes.router)
    app.include_router(page_routes.router)
    for kind in (GpuloomError, HTTPException):
        app.add_exception_handler(kind, answer_error)

    # Innermost first.
    app.add_middleware(BodyBudget)
    app.add_middleware(CatchFailures)
    app.add_middleware(CrossOrigin)
    app.add_middleware(RequestLog)
    return app
