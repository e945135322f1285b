"""The chat and text completion routes. The pipeline takes their bodies as they are."""

from collections.abc import Iterable

from fastapi import APIRouter, Request, Response

from backends.serving.generation import Generation
from backends.serving.language_model import ServedModel
from endpoints.generation.outputs import ChoiceGroup, Delta
from endpoints.generation.parameters import ChatParameters, CompletionParameters
from endpoints.generation.pipeline import respond
from endpoints.generation.protocol import Parameters, Protocol
from endpoints.http.body import describe_body
from endpoints.openai.encoders import ChatEncoder, CompletionEncoder, ResponseEncoder

router = APIRouter()


@router.post("/v1/chat/completions", openapi_extra=describe_body(ChatParameters))
async def create_chat_completion(request: Request) -> Response:
    """Answers a conversation, in one response or as server-sent events."""
    return await respond(request, _Completions(ChatParameters, ChatEncoder))


@router.post("/v1/completions", openapi_extra=describe_body(CompletionParameters))
async def create_completion(request: Request) -> Response:
    """Continues one prompt or several, in one response or as server-sent events."""
    return await respond(request, _Completions(CompletionParameters, CompletionEncoder))


class _Completions(Protocol[Parameters]):
    def __init__(self, kind: type[Parameters], encoder_kind: type[ResponseEncoder]) -> None:
        self.kind = kind
        self._encoder_kind = encoder_kind

    def start(
        self, parameters: Parameters, model: ServedModel, group: ChoiceGroup, generation: Generation
    ) -> bytes:
        include_usage = parameters.stream_options.include_usage
        self._encoder = self._encoder_kind(model.id, model.text.tokenizer, include_usage=include_usage)
        self.id = self._encoder.id
        return b""

    def encode_chunks(self, deltas: Iterable[Delta]) -> bytes:
        return self._encoder.encode_chunks(deltas)

    def encode_final_chunks(self, group: ChoiceGroup) -> bytes:
        return self._encoder.encode_final_chunks(self._usage(group))

    def encode_response(self, group: ChoiceGroup) -> bytes:
        return self._encoder.encode_response((choice.take() for choice in group.choices), self._usage(group))

    def _usage(self, group: ChoiceGroup) -> dict[str, object]:
        if self.kind is not ChatParameters:
            return group.usage()
        details = {"reasoning_tokens": sum(choice.reasoning_tokens for choice in group.choices)}
        return group.usage() | {"completion_tokens_details": details}
