"""Reads a request's JSON body into a checked model. Every fault is a 4xx that names its place."""

import asyncio
import json
import math
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from fastapi import Request
from pydantic import BaseModel, BeforeValidator, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from endpoints.http.errors import ApiError, over_limit, quoted
from endpoints.http.limits import check_shape
from endpoints.http.thread_pools import Offload
from loaders.settings.limits import LimitSettings

Place = tuple[str | int, ...]


class Body(BaseModel, strict=True, allow_inf_nan=False):
    """Unknown fields are ignored, null means unset, and as in JSON itself 5.0 is the integer 5."""

    @model_validator(mode="before")
    @classmethod
    def _read_as_json_means_it(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in fields.items()
            if value is not None
        }


# For a field that clients send as "", [] or {} when they have nothing to put in it.
EmptyIsUnset = BeforeValidator(lambda value: None if value in ("", [], {}) else value)

BodyT = TypeVar("BodyT", bound=Body)


async def parse_body(request: Request, kind: type[BodyT]) -> BodyT:
    """The request's body, within the limits. No body at all reads as `{}`."""
    limits: LimitSettings = request.app.state.options.limits
    offload: Offload = request.app.state.offload
    content = await read_body(request) or b"{}"
    return await offload.run(lambda: validate(kind, decode_object(content, limits)), len(content))


async def read_body(request: Request) -> bytes:
    limits: LimitSettings = request.app.state.options.limits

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
        refusal = over_limit("The body came too slowly", limits, "receive_timeout_s", status=408)
        refusal.headers = {"Connection": "close"}
        raise refusal from None
    return bytes(received)


def decode_object(content: bytes, limits: LimitSettings) -> dict[str, Any]:
    """The body's fields. No number in them is NaN or infinite, and every string can be encoded."""
    try:
        if (encoding := json.detect_encoding(content)) != "utf-8":
            content = content.decode(encoding).encode()
        check_shape(content, limits)
        try:
            fields = msgspec.json.decode(content)
        except ValueError:
            # Python's reader is slower and accepts more, which lets the fault be found and named.
            fields = json.loads(content.decode(errors="surrogatepass"))
            _refuse_what_json_forbids(fields, ())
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
    param = _spell(problem["loc"])
    if problem["type"] == "missing":
        raise ApiError(f"{param} is required.", param=param, code="missing_required_parameter")
    if problem["type"] == "model_type":
        reason = "Input should be an object"
    else:
        reason = problem["msg"].removeprefix("Value error, ")
    raise ApiError(f"{param} is {quoted(problem['input'])}. {reason}.", param=param, code="invalid_value")


def describe_body(kind: type[Body]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body, which it does only once the key has passed."""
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


def _refuse_what_json_forbids(value: object, place: Place) -> None:
    problem = None
    if isinstance(value, float) and not math.isfinite(value):
        problem = "is not a finite number"
    elif isinstance(value, str) and value.encode(errors="replace").decode() != value:
        problem = "holds half of a surrogate pair, which is not Unicode text"
    elif isinstance(value, dict):
        for name, item in value.items():
            _refuse_what_json_forbids(name, place)
            _refuse_what_json_forbids(item, (*place, name))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _refuse_what_json_forbids(item, (*place, index))
    if problem:
        param = _spell(place)
        raise ApiError(f"{param or 'The body'} {problem}.", param=param or None, code="invalid_value")


def _spell(place: Iterable[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in place).lstrip(".")
