"""Logs one line per request, when `log_requests` is on."""

import logging
import time
import traceback

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endpoints.http.errors import ApiError, as_api_error
from endpoints.http.keys import Keys

logger = logging.getLogger(__name__)


class RequestLog:
    """Headers and the query string are left out, because keys travel in them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["app"].state.options.log_requests:
            await self._app(scope, receive, send)
            return
        started_s = time.monotonic()
        status = "no reply"

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_noting_status)
        finally:
            host = scope["client"][0] if scope.get("client") else None
            elapsed_ms = (time.monotonic() - started_s) * 1000
            path = redact_keys(scope["path"], scope["app"].state.keys)
            logger.info("%s %r from %r: %s in %.0f ms", scope["method"], path, host, status, elapsed_ms)


def redact_keys(text: str, keys: Keys | None) -> str:
    """For a client's text on its way to the log: people paste keys into URLs and prompts."""
    for key in sorted((*keys.api_keys, keys.admin_key), key=len, reverse=True) if keys else ():
        text = text.replace(key, "<key>")
    return text


def report_failure(error: Exception, scope: Scope) -> ApiError:
    """Logs it, and returns what the client is told."""
    state = scope["app"].state
    trace = redact_keys("".join(traceback.format_exception(error)).rstrip(), state.keys)
    # An exception's message may quote a client, so each line is marked and control codes are spelled out.
    marked = (f"  | {line if line.isprintable() else repr(line)}" for line in trace.split("\n"))
    logger.error("A request failed:\n%s", "\n".join(marked))
    reply = as_api_error(error)
    if state.options.send_tracebacks:
        reply.trace = trace
    return reply


class CatchFailures:
    """The server would log the traceback as it is."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_answered = False

        async def send_noting_answer(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        try:
            await self._app(scope, receive, send_noting_answer)
        except Exception as error:
            reply = report_failure(error, scope)
            if not has_answered:
                await reply.response()(scope, receive, send)
