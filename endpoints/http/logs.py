"""The request log, and the logging of unhandled exceptions. A client cannot forge a line in either."""

import logging
import re
import time
import traceback
from collections.abc import Awaitable

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endpoints.http.callers import ANONYMOUS, RECORD_KEY, RequestRecord, request_record
from endpoints.http.context import http_context
from endpoints.http.errors import ApiError, as_api_error
from endpoints.http.keys import redact_keys

logger = logging.getLogger(__name__)

_CLIENT_CLOSED = 499  # nginx's status for a client that left before any reply.
_MAX_LOGGED_LENGTH = 500
# An error may quote a client's prompt, or too little of a key for `redact_keys` to recognize it.
_QUOTED_TEXT = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1?""", re.DOTALL)


class RequestLogMiddleware:
    """Keeps a record of each request, counts it for the metrics, and logs a line for it.

    Headers and the query string are left out, because they can hold keys.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        context, started_s = http_context(scope), time.monotonic()
        record = scope[RECORD_KEY] = RequestRecord(context.callers)

        # This is no coroutine function, so that a stream does not pay for one more frame with each chunk.
        def tracking_send(message: Message) -> Awaitable[None]:
            record.status = record.status or message["status"]  # The first message starts the reply.
            return send(message)

        try:
            await self._app(scope, receive, tracking_send)
        finally:
            record.close()
            # A client chooses its path, so a label holds only the path of a route.
            route, status = record.route or "other", record.status or _CLIENT_CLOSED
            context.request_counts[route, str(status)] += 1
            if record.error_code:
                context.error_counts[route, record.error_code] += 1
            if context.options.log_requests:
                _log_request(scope, record, status, time.monotonic() - started_s)


async def record_route(request: Request) -> None:
    """Every route depends on this, since middleware does not see which one was chosen."""
    scope = request.scope
    # A route's own path lacks the prefixes of its routers, so it is used only where there are placeholders.
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    request_record(request).route = scope["route"].path if request.path_params else path


def _log_request(scope: Scope, record: RequestRecord, status: int, elapsed_s: float) -> None:
    keys, usage = http_context(scope).keys, record.usage
    details = ""
    if record.caller is not ANONYMOUS:
        details += f" key={record.caller.name!r}"
    if record.model:
        details += f" model={redact_keys(record.model, keys)[:_MAX_LOGGED_LENGTH]!r}"
    if usage.requests:
        details += f" prompt_tokens={usage.prompt_tokens} completion_tokens={usage.completion_tokens}"
    if record.is_cancelled:
        details += " cancelled=true"
    if record.error_code:
        reason = _QUOTED_TEXT.sub("...", redact_keys(record.error_message, keys)[:_MAX_LOGGED_LENGTH])
        details += f" error={record.error_code} reason={reason!r}"
    method, path = scope["method"], redact_keys(scope["path"], keys)
    host = scope["client"][0] if scope.get("client") else None
    logger.info("%s %r from %r: %d in %.0f ms%s", method, path, host, status, elapsed_s * 1000, details)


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
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            api_error = log_unhandled_error(error, scope)
            if request_record(scope).status is None:
                await api_error.response(scope)(scope, receive, send)
