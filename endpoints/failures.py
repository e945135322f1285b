"""Failures that nobody foresaw: the client gets a 500, and the log a traceback that cannot forge a line."""

import traceback

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endpoints.errors import ApiError, as_api_error
from endpoints.request_log import logger, without_keys


def report_failure(error: Exception, scope: Scope) -> ApiError:
    """Logs it, and returns what the client is told."""
    state = scope["app"].state
    trace = without_keys("".join(traceback.format_exception(error)).rstrip(), state.keys)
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
