"""The routes of Anthropic's Messages API."""

import msgspec
from fastapi import APIRouter, Request, Response

from endpoints.anthropic.protocol import Messages
from endpoints.anthropic.schemas import MessagesBody
from endpoints.generation.pipeline import respond, respond_with_count
from endpoints.http.body import describe_body

router = APIRouter(prefix="/v1/messages")


@router.post("", openapi_extra=describe_body(MessagesBody))
async def create_message(request: Request) -> Response:
    """Answers a conversation as Anthropic's API does, in one response or as server-sent events."""
    return await respond(request, Messages())


@router.post("/count_tokens", openapi_extra=describe_body(MessagesBody))
async def count_message_tokens(request: Request) -> Response:
    """Counts the tokens of a request's prompt, including its tools."""
    return await respond_with_count(request, Messages(), _encode_count)


def _encode_count(tokens: int) -> bytes:
    return msgspec.json.encode({"input_tokens": tokens})
