"""Reads a JSON body and validates it with pydantic. Every error is a 4xx that names the field."""

import asyncio
import json
import math
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from fastapi import Request
from pydantic import BaseModel, BeforeValidator, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from endpoints.http.callers import request_record
from endpoints.http.context import http_context
from endpoints.http.errors import ApiError, over_limit, quoted
from endpoints.http.limits import check_json_size
from loaders.settings.limits import LimitSettings

FieldPath = tuple[str | int, ...]


class Body(BaseModel, strict=True, allow_inf_nan=False):
    """Unknown fields are ignored, null means unset, and 5.0 is accepted as the integer 5."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_json(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in fields.items()
            if value is not None
        }


# For fields that clients send as "", [] or {} when they have no value.
EmptyIsUnset = BeforeValidator(lambda value: None if value in ("", [], {}) else value)

BodyT = TypeVar("BodyT", bound=Body)


async def parse_body(request: Request, kind: type[BodyT]) -> BodyT:
    """An empty body is read as `{}`."""
    context, caller = http_context(request), request_record(request).caller.identity
    content = await read_body(request) or b"{}"
    return await context.threads.run(
        len(content), _parse, content, kind, context.options.limits, caller=caller
    )


def _parse(content: bytes, kind: type[BodyT], limits: LimitSettings) -> BodyT:
    return validate(kind, decode_object(content, limits))


async def read_body(request: Request) -> bytes:
    limits = http_context(request).options.limits

    def check_size(size_bytes: int) -> None:
        if size_bytes > limits.max_body_mib * 2**20:
            raise over_limit("The body is too large", limits, "max_body_mib", status=413)

    if (announced := request.headers.get("content-length", "")).isdecimal():
        check_size(int(announced.lstrip("0") or 0))
    received = bytearray()
    try:
        async with asyncio.timeout(limits.receive_timeout_s):
            async for chunk in request.stream():
                check_size(len(received) + len(chunk))
                received += chunk
    except ClientDisconnect:
        raise ApiError("The connection closed before the body was complete.") from None
    except TimeoutError:
        error = over_limit("The body came too slowly", limits, "receive_timeout_s", status=408)
        error.headers = {"Connection": "close"}
        raise error from None
    request_record(request).check_key()
    return bytes(received)


def decode_object(content: bytes, limits: LimitSettings) -> dict[str, Any]:
    """In the result, every number is finite and every string is valid Unicode."""
    try:
        if (encoding := json.detect_encoding(content)) != "utf-8":
            content = content.decode(encoding).encode()
        check_json_size(content, limits)
        try:
            fields = msgspec.json.decode(content)
        except ValueError:
            # The standard library's parser is slower but more lenient, so it can locate the bad value.
            fields = json.loads(content.decode(errors="surrogatepass"))
            _reject_invalid_json_values(fields, ())
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    return fields


def validate(kind: type[BodyT], fields: dict[str, Any]) -> BodyT:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
    param = _format_path(problem["loc"])
    if problem["type"] == "missing":
        raise ApiError(f"{param} is required.", param=param, code="missing_required_parameter")
    if problem["type"] == "model_type":
        reason = "Input should be an object"
    else:
        reason = problem["msg"].removeprefix("Value error, ")
    raise ApiError(f"{param} is {quoted(problem['input'])}. {reason}.", param=param, code="invalid_value")


def describe_body(kind: type[Body]) -> dict[str, Any]:
    """Returns `openapi_extra` for a route. Routes read their own bodies, so that the key is checked first."""
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        referred = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else {}
        return {key: inline(value) for key, value in (referred | node).items() if key != "$ref"}

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inline(schema)}}}}


def _reject_invalid_json_values(value: object, path: FieldPath) -> None:
    problem = None
    if isinstance(value, float) and not math.isfinite(value):
        problem = "is not a finite number"
    elif isinstance(value, str) and value.encode(errors="replace").decode() != value:
        problem = "holds half of a surrogate pair, which is not Unicode text"
    elif isinstance(value, dict):
        for name, item in value.items():
            _reject_invalid_json_values(name, path)
            _reject_invalid_json_values(item, (*path, name))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _reject_invalid_json_values(item, (*path, index))
    if problem:
        param = _format_path(path)
        raise ApiError(f"{param or 'The body'} {problem}.", param=param or None, code="invalid_value")


def _format_path(path: Iterable[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in path).lstrip(".")
