"""Checks the API key or admin key of a request."""

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from endpoints.http.callers import Caller, request_record
from endpoints.http.context import http_context
from endpoints.http.errors import ApiError
from endpoints.http.origins import is_untrusted_origin


async def require_key(request: Request) -> None:
    if http_context(request).keys:
        _authenticate(request, "x-api-key", needs_admin=False)


async def require_admin_key(request: Request) -> None:
    if http_context(request).keys:
        _authenticate(request, "x-admin-key", needs_admin=True)


def is_admin(request: Request) -> bool:
    """For routes that show an admin more. The order is x-admin-key, x-api-key, then Authorization."""
    context = http_context(request)
    if context.keys is None:
        return not is_untrusted_origin(request)
    caller = context.callers.find(_presented_key(request, "x-admin-key", "x-api-key"))
    return caller is not None and caller.is_admin


def caller_of(request: Request) -> Caller:
    """Returns the caller that the route's key check has let in."""
    return request_record(request).caller


def unauthorized(problem: str, header: str) -> ApiError:
    return ApiError(
        f"{problem}. Send it from api_tokens.yml as `Authorization: Bearer <key>` or `{header}: <key>`.",
        status=401,
        code="invalid_api_key",
        headers={"WWW-Authenticate": "Bearer"},
    )


def _authenticate(request: Request, header: str, *, needs_admin: bool) -> None:
    presented = _presented_key(request, header)
    if caller := http_context(request).callers.find(presented):
        request_record(request).caller = caller
    if caller is None or (needs_admin and not caller.is_admin):
        wanted = "the admin key" if needs_admin else "an API key"
        problem = f"The key that was sent is not {wanted}" if presented else f"This route needs {wanted}"
        raise unauthorized(problem, header)


def _presented_key(request: Request, *headers: str) -> bytes:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    bearer = credentials if scheme.lower() == "bearer" else ""
    presented = next((request.headers[header] for header in headers if request.headers.get(header)), bearer)
    return presented.encode("latin-1").strip()


# Route dependencies. HTTPBearer checks nothing: it only gives the /docs page its field for a key.
ANY_KEY = (Depends(HTTPBearer(auto_error=False)), Depends(require_key))
ADMIN_KEY = (Depends(HTTPBearer(auto_error=False)), Depends(require_admin_key))
