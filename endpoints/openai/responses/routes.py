"""The routes that create, retrieve and delete responses."""

from fastapi import APIRouter, Request, Response

from endpoints.generation.context import app_context
from endpoints.generation.pipeline import respond
from endpoints.generation.validation import unsupported
from endpoints.http.auth import caller_of
from endpoints.http.body import describe_body
from endpoints.http.errors import ApiError
from endpoints.http.responses import json_response
from endpoints.openai.responses.protocol import Responses, describe_forgotten
from endpoints.openai.responses.schema import ResponsesBody
from endpoints.openai.responses.store import ResponseStore

router = APIRouter()


@router.post("/v1/responses", openapi_extra=describe_body(ResponsesBody))
async def create_response(request: Request) -> Response:
    """Answers a conversation in OpenAI's Responses format, whole or as server-sent events."""
    limits = app_context(request).options.limits
    return await respond(request, Responses(_store(request), caller_of(request).identity, limits))


@router.get("/v1/responses/{response_id}")
async def retrieve_response(request: Request, response_id: str) -> Response:
    """Returns a response that was stored with the caller's key."""
    if (stream := request.query_params.get("stream", "false")).lower() != "false":
        raise unsupported("stream", stream)
    if (stored := _store(request).get(caller_of(request).identity, response_id)) is None:
        raise _not_found(response_id)
    return Response(stored, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    """Forgets a response that was stored with the caller's key."""
    if not _store(request).delete(caller_of(request).identity, response_id):
        raise _not_found(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


def _store(request: Request) -> ResponseStore:
    return app_context(request).state(ResponseStore)


def _not_found(response_id: str) -> ApiError:
    return ApiError(describe_forgotten(response_id), status=404, code="response_not_found")
