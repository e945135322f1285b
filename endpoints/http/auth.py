"""Checks the API key or admin key of a request."""

import hmac

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from endpoints.http.context import http_context
from endpoints.http.errors import ApiError
from endpoints.http.origins import is_untrusted_origin


async def require_key(request: Request) -> None:
    if keys := http_context(request).keys:
        _check(request, "x-api-key", (*keys.api_keys, keys.admin_key), "an API key")


async def require_admin_key(request: Request) -> None:
    if keys := http_context(request).keys:
        _check(request, "x-admin-key", (keys.admin_key,), "the admin key")


def is_admin(request: Request) -> bool:
    """For routes that show an admin more. The order is x-admin-key, x-api-key, then Authorization."""
    keys = http_context(request).keys
    if keys is None:
        return not is_untrusted_origin(request)
    return _matches(_presented_key(request, "x-admin-key", "x-api-key"), (keys.admin_key,))


def caller_identity(request: Request) -> bytes:
    """Identifies an authenticated caller by its key. With authentication off, all callers are the same."""
    return _presented_key(request, "x-api-key") if http_context(request).keys else b""


def unauthorized(problem: str, header: str) -> ApiError:
    return ApiError(
        f"{problem}. Send it from api_tokens.yml as `Authorization: Bearer <key>` or `{header}: <key>`.",
        status=401,
        code="invalid_api_key",
        headers={"WWW-Authenticate": "Bearer"},
    )


def _check(request: Request, header: str, accepted: tuple[str, ...], wanted: str) -> None:
    presented = _presented_key(request, header)
    if not _matches(presented, accepted):
        problem = f"The key that was sent is not {wanted}" if presented else f"This route needs {wanted}"
        raise unauthorized(problem, header)


def _presented_key(request: Request, *headers: str) -> bytes:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    bearer = credentials if scheme.lower() == "bearer" else ""
    presented = next((request.headers[header] for header in headers if request.headers.get(header)), bearer)
    return presented.encode("latin-1").strip()


def _matches(presented: bytes, accepted: tuple[str, ...]) -> bool:
    # Every key is compared, so that the time taken does not tell which one matched.
    return sum(hmac.compare_digest(presented, key.encode()) for key in accepted) > 0


# Route dependencies. HTTPBearer checks nothing: it only gives the /docs page its field for a key.
ANY_KEY = (Depends(HTTPBearer(auto_error=False)), Depends(require_key))
ADMIN_KEY = (Depends(HTTPBearer(auto_error=False)), Depends(require_admin_key))
