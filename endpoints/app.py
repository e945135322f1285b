"""Builds the FastAPI app from the routers and middleware."""

from fastapi import Depends, FastAPI
from starlette.exceptions import HTTPException

from endpoints.admin.routes import router as admin_router
from endpoints.anthropic.routes import router as messages_router
from endpoints.generation.context import AppContext
from endpoints.http.auth import ANY_KEY
from endpoints.http.errors import handle_error
from endpoints.http.limits import BodyBudgetMiddleware
from endpoints.http.logs import RequestLogMiddleware, UnhandledErrorMiddleware, record_route
from endpoints.http.origins import OriginMiddleware
from endpoints.http.proxies import ProxyMiddleware
from endpoints.kobold.routes import router as kobold_router
from endpoints.monitoring.metrics import router as metrics_router
from endpoints.monitoring.page import router as page_router
from endpoints.monitoring.status import router as status_router
from endpoints.openai.completions import router as generation_router
from endpoints.openai.embeddings import router as embedding_router
from endpoints.openai.models import router as model_router
from endpoints.openai.rerank import router as rerank_router
from endpoints.openai.responses.routes import router as responses_router
from loaders.errors import GpuloomError


def create_app(context: AppContext) -> FastAPI:
    app = FastAPI(title="gpuloom", version="1", dependencies=[Depends(record_route)])
    app.state.context = context  # Read it through `app_context` or `http_context`, which are typed.

    app.include_router(generation_router, dependencies=ANY_KEY)
    app.include_router(messages_router, dependencies=ANY_KEY)
    app.include_router(responses_router, dependencies=ANY_KEY)
    app.include_router(embedding_router, dependencies=ANY_KEY)
    app.include_router(rerank_router, dependencies=ANY_KEY)
    app.include_router(model_router, dependencies=ANY_KEY)
    app.include_router(admin_router)
    app.include_router(kobold_router)
    app.include_router(status_router)
    app.include_router(metrics_router)
    app.include_router(page_router)
    for kind in (GpuloomError, HTTPException):
        app.add_exception_handler(kind, handle_error)

    # The middleware that is added last sees a request first.
    app.add_middleware(ProxyMiddleware)
    app.add_middleware(BodyBudgetMiddleware)
    app.add_middleware(UnhandledErrorMiddleware)
    app.add_middleware(OriginMiddleware)
    app.add_middleware(RequestLogMiddleware)
    return app
