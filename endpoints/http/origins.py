"""CORS and cross-site request protection. With authentication off, only the origin keeps a web page out."""

import ipaddress
import re
import socket
from urllib.parse import urlsplit

from fastapi.middleware.cors import CORSMiddleware
from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from endpoints.http.context import HttpOptions, http_context
from endpoints.http.errors import ApiError, quoted

# All other routes are closed to untrusted origins, so a new route is protected by default. `/` is open so
# that links to the status page work; it holds no data and cannot be framed.
_OPEN_PATHS = re.compile(
    r"/(|v1/(completions|chat/completions|models(/.*)?)|health|ready|docs|redoc|openapi.json)"
)


class OriginMiddleware:
    """Sends CORS headers to trusted origins, and rejects requests from the others.

    Withholding the headers would only hide the response: a form submission would still take effect.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._with_cors = CORSMiddleware(
            app, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"], expose_headers=["Retry-After"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif not is_untrusted_origin(request := HTTPConnection(scope)):
            await self._with_cors(scope, receive, send)
        elif scope["method"] == "OPTIONS" or not _OPEN_PATHS.fullmatch(scope["path"]):
            await _forbidden(request).response(scope)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def is_untrusted_origin(request: HTTPConnection) -> bool:
    """Whether authentication is off and the caller is a web page that is neither ours nor allowed."""
    context = http_context(request)
    options = context.options
    if context.keys or "*" in options.allowed_origins:
        return False
    headers = request.headers
    host = headers.get("host", "").lower()
    if (origin := headers.get("origin")) is not None:
        is_own = origin.lower() in (f"http://{host}", f"https://{host}") and _is_own_name(host, options)
        return not (is_own or origin.lower() in options.allowed_origins)
    # Browsers leave Origin out of a GET for an image or a link, and of a GET to the page's own host.
    if request.scope["method"] not in ("GET", "HEAD") or not _is_browser(headers):
        return False
    if headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        return True
    is_allowed = any(allowed.partition("://")[2] == host for allowed in options.allowed_origins)
    return not (is_allowed or _is_own_name(host, options))


def _is_own_name(host: str, options: HttpOptions) -> bool:
    """Guards against DNS rebinding: the owner of any other name could point it at this machine."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        if name not in ("localhost", options.host.lower(), socket.gethostname().lower()):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_browser(headers: Headers) -> bool:
    """Over plain HTTP, Accept-Language is the only browser header that a page cannot remove.

    Node's fetch sends it too, but with Sec-Fetch-Mode, which a browser never sends without Sec-Fetch-Site.
    """
    return (
        "sec-fetch-site" in headers
        or "referer" in headers
        or ("accept-language" in headers and "sec-fetch-mode" not in headers)
    )


def _forbidden(request: HTTPConnection) -> ApiError:
    origin = request.headers.get("origin")
    page = "This web page" if origin is None else f"A web page of {quoted(origin)}"
    return ApiError(
        f"{page} may not call this route while network.disable_auth is on. "
        "Add its origin to network.allowed_origins, or use keys.",
        status=403,
        code="origin_not_allowed",
    )
