"""The rerank routes, in the format of Cohere and Jina. A cross-encoder scores each document for the query."""

import logging
import math
import struct
import uuid
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field, WithJsonSchema

from backends.errors import GenerationError, TooManyTokensError
from backends.protocol.messages import Embedding
from endpoints.generation.access import ModelAccess
from endpoints.generation.context import AppContext, app_context
from endpoints.http.body import Body, EmptyIsUnset, describe_body, parse_body
from endpoints.http.errors import ApiError, over_limit, quoted
from endpoints.http.keys import redact_keys
from endpoints.http.responses import CancellableResponse
from endpoints.openai.encoder_choice import choose_encoder

logger = logging.getLogger(__name__)
router = APIRouter()

# `_document_text` validates a document, since its errors are clearer than those of a union.
_OBJECT_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
_Document = Annotated[Any, WithJsonSchema({"anyOf": [{"type": "string"}, _OBJECT_SCHEMA]})]
_MAX_RANK_FIELDS = 64


class RerankParameters(Body):
    model: str | None = Field(default=None, max_length=1024)
    query: str
    documents: list[_Document] = Field(description="Strings, or objects that have `text`.")
    top_n: int = Field(
        default=0, ge=0, validation_alias=AliasChoices("top_n", "top_k"), description="Unset or 0: all."
    )
    return_documents: bool = False
    rank_fields: Annotated[Annotated[list[str], Field(max_length=_MAX_RANK_FIELDS)] | None, EmptyIsUnset] = (
        Field(default=None, description="The fields of an object that are scored, in place of `text`.")
    )
    max_tokens_per_doc: int | None = Field(default=None, ge=1)


@router.post("/v2/rerank", name="rerank_v2", openapi_extra=describe_body(RerankParameters))
@router.post("/v1/rerank", openapi_extra=describe_body(RerankParameters))
async def rerank(request: Request) -> Response:
    """Orders documents by their relevance to a query, best first."""
    context, access = app_context(request), ModelAccess(request)
    access.record.admit()
    parameters, limits = await parse_body(request, RerankParameters), context.options.limits
    if (count := len(parameters.documents)) > limits.max_sequences:
        raise over_limit(f"documents holds {count} texts", limits, "max_sequences", param="documents")
    fields = list(dict.fromkeys(parameters.rank_fields or ()))
    texts = [_document_text(document, index, fields) for index, document in enumerate(parameters.documents)]
    return CancellableResponse(_rerank(context, access, parameters, texts))


def _document_text(document: object, index: int, rank_fields: Sequence[str]) -> str:
    if isinstance(document, str):
        return document
    param = f"documents[{index}]"
    if not isinstance(document, dict):
        raise ApiError(
            f"{param} is {quoted(document)}. Send a string or an object.", param=param, code="invalid_value"
        )
    values = {name: document[name] for name in rank_fields or ("text",) if document.get(name) is not None}
    if not values or not all(isinstance(value, str) for value in values.values()):
        problem = f"{param} must have a string in {'the fields of rank_fields' if rank_fields else 'text'}."
        raise ApiError(problem, param=param, code="invalid_value")
    if len(rank_fields) > 1:
        return "\n".join(f"{name}: {value}" for name, value in values.items())
    return str(*values.values())


async def _rerank(
    context: AppContext, access: ModelAccess, parameters: RerankParameters, texts: list[str]
) -> bytes:
    if context.options.log_prompt:
        logger.info("rerank query: %r", redact_keys(parameters.query, context.keys))
        for text in texts:
            logger.info("rerank document: %r", redact_keys(text, context.keys))
    if not (reranker := await choose_encoder(context, access, parameters.model, "rerank")):
        raise ApiError(
            "No reranker is loaded. Add a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2, under "
            "`models:` in the config.",
            status=503,
            param="model",
            code="no_reranker",
        )
    limits, query, max_tokens = context.options.limits, parameters.query, parameters.max_tokens_per_doc
    outputs: list[Embedding] = []
    try:
        with access.charging_encoder() as on_tokens:
            if texts:
                outputs = await reranker.score(query, texts, limits, max_tokens, access.identity, on_tokens)
    except TooManyTokensError:
        problem = "documents has too many tokens, counting the query once for each"
        raise over_limit(problem, limits, "max_request_tokens", param="documents") from None
    size_bytes = sum(map(len, texts)) if parameters.return_documents else len(texts)
    return await context.threads.run(
        size_bytes, _encode_response, parameters, reranker.id, outputs, caller=access.identity
    )


def _encode_response(parameters: RerankParameters, model_id: str, outputs: Sequence[Embedding]) -> bytes:
    scores = [struct.unpack("f", output.vector)[0] for output in outputs]
    for index, score in enumerate(scores):
        if not math.isfinite(score):
            raise GenerationError(f"{model_id} gave a score that is not finite for documents[{index}].")
    results = []
    for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: parameters.top_n or None]:
        result: dict[str, object] = {"index": index, "relevance_score": scores[index]}
        if parameters.return_documents:
            document = parameters.documents[index]
            result["document"] = {"text": document} if isinstance(document, str) else document
        if outputs[index].truncated:
            result["truncated"] = True
        results.append(result)
    tokens = sum(output.tokens for output in outputs)
    return msgspec.json.encode(
        {
            "id": f"rerank-{uuid.uuid4().hex}",
            "model": model_id,
            "results": results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},  # where Jina's clients look
            "meta": {"tokens": {"input_tokens": tokens}},  # where Cohere's do
        }
    )
