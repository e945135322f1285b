"""The body of a request for embeddings, and its reply."""

import asyncio
import base64
import logging
from collections.abc import Sequence
from typing import Literal
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.datastructures import State

from backends.errors import GenerationError
from backends.protocol.messages import Embedding
from backends.serving.language_model import ServedModel
from backends.serving.registry import ModelRegistry
from endpoints.generation.parameters import TextsOrIds
from endpoints.http.body import Body, describe_body, parse_body
from endpoints.http.errors import ApiError, over_limit
from endpoints.http.logs import redact_keys
from endpoints.http.responses import AttendedResponse, EventStream
from endpoints.http.thread_pools import Offload
from endpoints.openai.pooling import Recipe, pool, pooling_requests, read_recipe
from endpoints.openai.tiktoken_ids import OpenAiVocabulary, decode_ids


class EmbeddingParameters(Body):
    inputs: TextsOrIds = Field(validation_alias="input", description="Token ids are OpenAI's, of cl100k_base")
    model: str | None = Field(default=None, max_length=1024)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1)

    def check_dimensions(self, model_id: str, most: int) -> None:
        if self.dimensions and self.dimensions > most:
            problem = f"dimensions is {self.dimensions}, but the vectors of {model_id} have only {most}."
            raise ApiError(problem, param="dimensions", code="invalid_value")


def write_reply(parameters: EmbeddingParameters, model_id: str, embeddings: Sequence[Embedding]) -> bytes:
    # Each entry is encoded apart, so that no one call holds the interpreter for long.
    data = []
    for index, embedding in enumerate(embeddings):
        vector = np.frombuffer(embedding.vector, np.float32)
        if not np.isfinite(vector).all():
            raise GenerationError(f"{model_id} gave numbers that are not finite for input[{index}].")
        if parameters.dimensions:
            vector = vector[: parameters.dimensions]
            vector = vector / (np.linalg.norm(vector) or np.float32(1))
        entry: dict[str, object] = {"object": "embedding", "index": index}
        if parameters.encoding_format == "base64":
            entry["embedding"] = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        else:
            entry["embedding"] = vector.tolist()
        if embedding.truncated:
            entry["truncated"] = True
        data.append(msgspec.Raw(msgspec.json.encode(entry)))
    tokens = sum(embedding.tokens for embedding in embeddings)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return msgspec.json.encode({"object": "list", "model": model_id, "data": data, "usage": usage})


logger = logging.getLogger(__name__)
router = APIRouter()


class EmbeddingState:
    """What is read once and kept between requests."""

    def __init__(self) -> None:
        self.vocabulary = OpenAiVocabulary()
        self.recipes: WeakKeyDictionary[ServedModel, Recipe] = WeakKeyDictionary()


@router.post("/v1/embeddings", openapi_extra=describe_body(EmbeddingParameters))
async def create_embeddings(request: Request) -> Response:
    """Embed texts with the language model that `model` names, or else with the embedding model."""
    state: State = request.app.state
    offload: Offload = state.offload
    parameters = await parse_body(request, EmbeddingParameters)
    if (count := len(parameters.inputs)) > state.options.limits.max_sequences:
        raise over_limit(f"input holds {count} texts", state.options.limits, "max_sequences", param="input")

    async def produce(stream: EventStream) -> bytes:
        texts = await _texts(state, parameters)
        if state.options.log_prompt:
            for text in texts:
                logger.info("embedding input: %r", redact_keys(text, state.keys))
        embed = _pooled if _names_language_model(state.registry, parameters.model) else _dedicated
        model_id, embeddings = await embed(state, parameters, texts)
        size_bytes = sum(len(embedding.vector) for embedding in embeddings)
        return await offload.run(lambda: write_reply(parameters, model_id, embeddings), size_bytes)

    return AttendedResponse(produce, ping_interval_s=0)


async def _texts(state: State, parameters: EmbeddingParameters) -> list[str]:
    inputs = parameters.inputs
    if len(texts := [given for given in inputs if isinstance(given, str)]) == len(inputs):
        return texts
    offload: Offload = state.offload
    encoding = await state.embeddings.vocabulary.get()
    return await offload.run(lambda: decode_ids(inputs, encoding), sum(map(len, inputs)))


def _names_language_model(registry: ModelRegistry, name: str | None) -> bool:
    """A lone model answers other routes under any name, but here only under its own."""
    if registry.embedder and name == registry.embedder.model.id:
        return False
    return any(name in (entry.id, *entry.aliases) for entry in registry.entries())


async def _dedicated(
    state: State, parameters: EmbeddingParameters, texts: list[str]
) -> tuple[str, list[Embedding]]:
    registry: ModelRegistry = state.registry
    if not (embedder := await registry.wait_for_embedder()):
        served = ", ".join(entry.id for entry in registry.entries()) or "none is configured"
        raise ApiError(
            "No embedding model is loaded. Set embeddings.embedding_model_name in the config (or call "
            f"/v1/model/embedding/load), or name a language model in `model` to pool from it: {served}.",
            status=503,
            param="model",
            code="no_embedding_model",
        )
    parameters.check_dimensions(embedder.model.id, embedder.dimensions)
    return embedder.model.id, await embedder.embed(texts, state.options.limits)


async def _pooled(
    state: State, parameters: EmbeddingParameters, texts: list[str]
) -> tuple[str, list[Embedding]]:
    registry: ModelRegistry = state.registry
    offload: Offload = state.offload
    recipes = state.embeddings.recipes
    async with registry.use(parameters.model) as model:
        parameters.check_dimensions(model.id, model.plan.spec.hidden_size)
        if model not in recipes:
            recipes[model] = await asyncio.to_thread(read_recipe, model)
        requests = await offload.run(
            lambda: pooling_requests(texts, model, recipes[model], state.options.limits),
            sum(len(text) + 1 for text in texts),
        )
        return model.id, await pool(model, requests)
