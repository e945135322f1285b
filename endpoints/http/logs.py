"""The access log, and the logging of unhandled exceptions. A client cannot forge a line in either."""

import logging
import time
import traceback

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endpoints.http.context import http_context
from endpoints.http.errors import ApiError, as_api_error
from endpoints.http.keys import redact_keys

logger = logging.getLogger(__name__)


class AccessLogMiddleware:
    """Logs a line per request. Headers and the query string are left out, because they can hold keys."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not http_context(scope).options.log_requests:
            await self._app(scope, receive, send)
            return
        started_s = time.monotonic()
        status = "no reply"

        async def tracking_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, tracking_send)
        finally:
            host = scope["client"][0] if scope.get("client") else None
            elapsed_ms = (time.monotonic() - started_s) * 1000
            path = redact_keys(scope["path"], http_context(scope).keys)
            logger.info("%s %r from %r: %s in %.0f ms", scope["method"], path, host, status, elapsed_ms)


def log_unhandled_error(error: Exception, scope: Scope) -> ApiError:
    """Logs the traceback, and returns the error to send to the client."""
    context = http_context(scope)
    trace = redact_keys("".join(traceback.format_exception(error)).rstrip(), context.keys)
    # An exception can quote a client, so each line is prefixed and control characters are escaped.
    marked = (f"  | {line if line.isprintable() else repr(line)}" for line in trace.split("\n"))
    logger.error("A request failed:\n%s", "\n".join(marked))
    api_error = as_api_error(error)
    if context.options.send_tracebacks:
        api_error.trace = trace
    return api_error


class UnhandledErrorMiddleware:
    """Answers with a 500. Without this, uvicorn would log the traceback with no escaping or redaction."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response_started = False

        async def tracking_send(message: Message) -> None:
            nonlocal response_started
            response_started = True
            await send(message)

        try:
            await self._app(scope, receive, tracking_send)
        except Exception as error:
            api_error = log_unhandled_error(error, scope)
            if not response_started:
                await api_error.response(scope)(scope, receive, send)
