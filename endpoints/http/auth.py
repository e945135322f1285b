"""API and admin keys: the file that holds them, and the check on each request."""

import hmac

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from endpoints.http.errors import ApiError
from endpoints.http.keys import Keys
from endpoints.http.origins import is_foreign_page


async def require_key(request: Request) -> None:
    if keys := request.app.state.keys:
        _check(request, "x-api-key", (*keys.api_keys, keys.admin_key), "an API key")


async def require_admin_key(request: Request) -> None:
    if keys := request.app.state.keys:
        _check(request, "x-admin-key", (keys.admin_key,), "the admin key")


def is_admin(request: Request) -> bool:
    """For answers that depend on the caller's rank. The first of the three headers that is sent decides."""
    keys: Keys | None = request.app.state.keys
    if keys is None:
        return not is_foreign_page(request)
    return _matches(_offered(request, "x-admin-key", "x-api-key"), (keys.admin_key,))


def caller_of(request: Request) -> bytes:
    """Tells apart the callers that `require_key` has let in. With keys off, they are all one."""
    return _offered(request, "x-api-key") if request.app.state.keys else b""


def key_refusal(problem: str, header: str) -> ApiError:
    return ApiError(
        f"{problem}. Send it from api_tokens.yml as `Authorization: Bearer <key>` or `{header}: <key>`.",
        status=401,
        code="invalid_api_key",
        headers={"WWW-Authenticate": "Bearer"},
    )


def _check(request: Request, header: str, accepted: tuple[str, ...], wanted: str) -> None:
    offered = _offered(request, header)
    if not _matches(offered, accepted):
        problem = f"The key that was sent is not {wanted}" if offered else f"This route needs {wanted}"
        raise key_refusal(problem, header)


def _offered(request: Request, *headers: str) -> bytes:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    bearer = credentials if scheme.lower() == "bearer" else ""
    offered = next((request.headers[header] for header in headers if header in request.headers), bearer)
    return offered.encode("latin-1").strip()


def _matches(offered: bytes, accepted: tuple[str, ...]) -> bool:
    # Every key is compared, so that the time taken does not tell which one matched.
    return sum(hmac.compare_digest(offered, key.encode()) for key in accepted) > 0


# HTTPBearer checks nothing here: it gives the /docs page its field for a key.
ANY_KEY = (Depends(HTTPBearer(auto_error=False)), Depends(require_key))
ADMIN_KEY = (Depends(HTTPBearer(auto_error=False)), Depends(require_admin_key))
