"""Puts the routes together."""

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from backends.serving.registry import ModelRegistry
from endpoints.admin.routes import router as admin_router
from endpoints.generation.inline_loading import InlineLoads
from endpoints.http.auth import require_key
from endpoints.http.context import HttpOptions
from endpoints.http.errors import answer_error
from endpoints.http.keys import Keys
from endpoints.http.limits import BodyBudget
from endpoints.http.logs import CatchFailures, RequestLog
from endpoints.http.origins import CrossOrigin
from endpoints.http.thread_pools import Offload
from endpoints.kobold.routes import ProgressBoard
from endpoints.kobold.routes import router as kobold_router
from endpoints.monitoring.metrics import make_metrics
from endpoints.monitoring.metrics import router as metrics_router
from endpoints.monitoring.page import router as page_router
from endpoints.monitoring.status import router as status_router
from endpoints.openai.completions import router as generation_router
from endpoints.openai.embeddings import EmbeddingState
from endpoints.openai.embeddings import router as embedding_router
from endpoints.openai.models import router as model_router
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
