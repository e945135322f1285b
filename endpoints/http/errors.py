"""Error responses. Each carries both OpenAI's `error` object and TabbyAPI's `detail` string."""

import reprlib
from collections.abc import Mapping

import msgspec
from fastapi import Request, Response
from starlette.exceptions import HTTPException

from backends.errors import QueueFullError, RefusedChangeError, UnknownModelError, UnsatisfiableRequestError
from loaders.errors import GpuloomError
from loaders.settings.limits import LimitSettings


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
        message = str(self).encode(errors="backslashreplace").decode()
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": message, "type": kind, "param": self.param, "code": self.code}
        if self.trace:
            error["trace"] = self.trace.encode(errors="backslashreplace").decode()
        return msgspec.json.encode({"error": error, "detail": message})

    def response(self) -> Response:
        return Response(self.body(), self.status, self.headers, media_type="application/json")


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
        case QueueFullError():
            return ApiError(str(error), status=429, code="queue_full", headers={"Retry-After": "1"})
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
    return as_api_error(error).response()


def quoted(value: object) -> str:
    """Returns the repr of a client's value, shortened to fit in an error message."""
    return reprlib.repr(value)
