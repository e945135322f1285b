"""What reverse proxies and uptime monitors expect of every route: HEAD, OPTIONS and X-Forwarded-Prefix."""

import re

from fastapi import Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
# The prefix goes into redirects and into the script of /docs, so it must be a plain path on this host.
_PREFIX = re.compile(r"(/[\w~-][\w.~-]*)+", re.ASCII)


class ProxyMiddleware:
    """It changes the method and the path, so it belongs inside any middleware that reads them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        scope = dict(scope)  # uvicorn reads its own copy to leave out the body of a reply to HEAD.
        if _PREFIX.fullmatch(prefix := Headers(scope=scope).get("x-forwarded-prefix", "").rstrip("/")):
            scope |= {"root_path": prefix, "path": prefix + scope["path"]}
        if scope["method"] == "HEAD":
            scope["method"] = "GET"
        elif scope["method"] == "OPTIONS" and (allowed := _allowed_methods(scope)):
            await Response(status_code=204, headers={"Allow": allowed})(scope, receive, send)
            return
        unrouted = dict(scope)

        async def send_with_allow(message: Message) -> None:
            if message.get("status") == 405:  # The router names the methods of only one route.
                MutableHeaders(scope=message)["Allow"] = _allowed_methods(unrouted)
            await send(message)

        await self._app(scope, receive, send_with_allow)


def _allowed_methods(scope: Scope) -> str:
    """Returns the value of the Allow header, which is empty if no route has this path."""
    allowed = [
        "GET, HEAD" if method == "GET" else method
        for method in _METHODS
        if any(route.matches({**scope, "method": method})[0] == Match.FULL for route in scope["app"].routes)
    ]
    return ", ".join([*allowed, "OPTIONS"]) if allowed else ""
