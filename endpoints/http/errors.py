"""Error responses. Each carries both OpenAI's `error` object and TabbyAPI's `detail` string.

On the routes of Anthropic's API, errors have Anthropic's shape instead.
"""

import re
import reprlib
from collections.abc import Mapping

import msgspec
from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Scope

from backends.errors import (
    QueueFullError,
    RefusedChangeError,
    UnknownModelError,
    UnsatisfiableRequestError,
    WrongTaskError,
)
from endpoints.http.callers import KeyBusyError, RevokedKeyError, request_record
from loaders.errors import GpuloomError
from loaders.settings.limits import LimitSettings

_ANTHROPIC_PATHS = re.compile(r"/v1/messages(/.*)?")
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class ApiError(GpuloomError):
    """An error that is reported to the client. `param` names the request field that caused it."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers
        self.trace: str | None = None

    def body(self) -> bytes:
        message = _as_unicode(str(self))
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": message, "type": kind, "param": self.param, "code": self.code}
        return msgspec.json.encode({"error": error | self._trace_field(), "detail": message})

    def anthropic_body(self) -> bytes:
        usual_kind = "api_error" if self.status >= 500 else "invalid_request_error"
        error = {"type": _ANTHROPIC_TYPES.get(self.status, usual_kind), "message": self._anthropic_message()}
        return msgspec.json.encode({"type": "error", "error": error | self._trace_field()})

    def record(self, scope: Scope) -> None:
        """Notes for the log and the metrics that the request ends with this error."""
        record = request_record(scope)
        record.error_code, record.error_message = self.code or f"http_{self.status}", str(self)

    def response(self, scope: Scope) -> Response:
        self.record(scope)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        body = self.anthropic_body() if _ANTHROPIC_PATHS.fullmatch(path) else self.body()
        return Response(body, self.status, self.headers, media_type="application/json")

    def _anthropic_message(self) -> str:
        return _as_unicode(str(self))

    def _trace_field(self) -> dict[str, str]:
        return {"trace": _as_unicode(self.trace)} if self.trace else {}


class ContextLengthError(ApiError):
    def __init__(self, message: str, *, param: str, tokens: int, max_tokens: int) -> None:
        super().__init__(message, param=param, code="context_length_exceeded")
        self.tokens = tokens
        self.max_tokens = max_tokens

    def _anthropic_message(self) -> str:
        """Claude Code compacts its conversation when it reads exactly these words."""
        return f"prompt is too long: {self.tokens} tokens > {self.max_tokens} maximum"


def _as_unicode(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def over_limit(
    problem: str, limits: LimitSettings, key: str, *, status: int = 400, param: str | None = None
) -> ApiError:
    message = f"{problem}: limits.{key} is {getattr(limits, key):.12g}."
    return ApiError(message, status=status, param=param, code="limit_exceeded")


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case UnknownModelError():
            return ApiError(str(error), status=404, param="model", code="model_not_found")
        case WrongTaskError():
            return ApiError(str(error), param="model", code="invalid_value")
        case QueueFullError():
            return ApiError(str(error), status=429, code="queue_full", headers={"Retry-After": "1"})
        case KeyBusyError():
            return ApiError(str(error), status=429, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        case RevokedKeyError():
            headers = {"WWW-Authenticate": "Bearer"}
            return ApiError(str(error), status=401, code="invalid_api_key", headers=headers)
        case UnsatisfiableRequestError():
            return ApiError(str(error), code="rules_not_met")
        case RefusedChangeError():
            return ApiError(str(error))
        case GpuloomError():
            return ApiError(str(error), status=503)
        case HTTPException():
            return ApiError(error.detail, status=error.status_code, headers=error.headers)
    return ApiError("gpuloom failed unexpectedly. The server's log has the cause.", status=500)


async def handle_error(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request.scope)


def quoted(value: object) -> str:
    """Returns the repr of a client's value, shortened to fit in an error message."""
    return reprlib.repr(value)
