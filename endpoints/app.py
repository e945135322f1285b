"""Puts the routes together."""

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from backends.registry import ModelRegistry
from endpoints.admin.inline import InlineLoads
from endpoints.admin.routes import router as admin_router
from endpoints.auth import Keys, require_key
from endpoints.body_budget import BodyBudget
from endpoints.errors import answer_error
from endpoints.failures import CatchFailures
from endpoints.health import router as status_router
from endpoints.kobold.progress import ProgressBoard
from endpoints.kobold.routes import router as kobold_router
from endpoints.metrics.collector import make_metrics
from endpoints.metrics.routes import router as metrics_router
from endpoints.offload import Offload
from endpoints.openai.embedding_routes import EmbeddingState
from endpoints.openai.embedding_routes import router as embedding_router
from endpoints.openai.generation_routes import router as generation_router
from endpoints.openai.model_routes import router as model_router
from endpoints.options import HttpOptions
from endpoints.origins import CrossOrigin
from endpoints.page.routes import router as page_router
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
    app.state.embeddings = EmbeddingState()
    app.state.kobold_progress = ProgressBoard()

    # HTTPBearer checks nothing here: it gives the /docs page its field for a key.
    needs_key = [Depends(HTTPBearer(auto_error=False)), Depends(require_key)]
    app.include_router(generation_router, dependencies=needs_key)
    app.include_router(embedding_router, dependencies=needs_key)
    app.include_router(model_router, dependencies=needs_key)
    app.include_router(admin_router)
    app.include_router(kobold_router)
    app.include_router(status_router)
    app.include_router(metrics_router)
    app.include_router(page_router)
    for kind in (GpuloomError, HTTPException):
        app.add_exception_handler(kind, answer_error)

    # Innermost first.
    app.add_middleware(BodyBudget)
    app.add_middleware(CatchFailures)
    app.add_middleware(CrossOrigin)
    app.add_middleware(RequestLog)
    return app
