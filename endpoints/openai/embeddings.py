"""The embeddings route, which is served by an embedding model or by pooling a language model."""

import asyncio
import base64
import logging
from collections.abc import Sequence
from typing import Annotated, Literal
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field

from backends.errors import GenerationError
from backends.protocol.messages import Embedding
from backends.serving.language_model import ServedModel
from endpoints.generation.access import ModelAccess
from endpoints.generation.context import AppContext, app_context
from endpoints.generation.parameters import CacheSalt, TextsOrIds
from endpoints.http.body import Body, EmptyIsUnset, describe_body, parse_body
from endpoints.http.errors import ApiError, over_limit
from endpoints.http.keys import redact_keys
from endpoints.http.responses import CancellableResponse
from endpoints.openai.encoder_choice import choose_encoder, choose_prompt, names_language_model
from endpoints.openai.pooling import PoolingConfig, pool, pooling_requests, read_pooling_config
from endpoints.openai.tiktoken_ids import OpenAiVocabulary, decode_ids

logger = logging.getLogger(__name__)
router = APIRouter()


class EmbeddingParameters(Body):
    inputs: TextsOrIds = Field(validation_alias="input", description="Token ids are OpenAI's, of cl100k_base")
    model: str | None = Field(default=None, max_length=1024)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1)
    prompt_name: Annotated[str | None, EmptyIsUnset] = Field(
        default=None, description="One of the model's prompts, which goes before each text."
    )
    input_type: Annotated[str | None, EmptyIsUnset] = Field(
        default=None, description="`query` or `document` chooses that prompt, if the model has it."
    )
    cache_salt: CacheSalt = ""

    def check_dimensions(self, model_id: str, maximum: int) -> None:
        if self.dimensions and self.dimensions > maximum:
            problem = f"dimensions is {self.dimensions}, but the vectors of {model_id} have only {maximum}."
            raise ApiError(problem, param="dimensions", code="invalid_value")


class _EmbeddingCache:
    def __init__(self) -> None:
        self.vocabulary = OpenAiVocabulary()
        self.pooling_configs: WeakKeyDictionary[ServedModel, PoolingConfig] = WeakKeyDictionary()


@router.post("/v1/embeddings", openapi_extra=describe_body(EmbeddingParameters))
async def create_embeddings(request: Request) -> Response:
    """Embeds texts with the model that `model` names, or else with the first embedding model."""
    context, access = app_context(request), ModelAccess(request)
    access.record.admit()
    parameters = await parse_body(request, EmbeddingParameters)
    if (count := len(parameters.inputs)) > context.options.limits.max_sequences:
        raise over_limit(f"input holds {count} texts", context.options.limits, "max_sequences", param="input")
    return CancellableResponse(_embed(context, access, parameters))


async def _embed(context: AppContext, access: ModelAccess, parameters: EmbeddingParameters) -> bytes:
    texts = await _texts(context, parameters, access.identity)
    if context.options.log_prompt:
        for text in texts:
            logger.info("embedding input: %r", redact_keys(text, context.keys))
    await access.wait_for_tasks(parameters.model)
    if names_language_model(context, parameters.model):
        model_id, embeddings = await _from_language_model(context, access, parameters, texts)
    else:
        model_id, embeddings = await _from_embedding_model(context, access, parameters, texts)
    size_bytes = sum(len(embedding.vector) for embedding in embeddings)
    return await context.threads.run(
        size_bytes, _encode_response, parameters, model_id, embeddings, caller=access.identity
    )


async def _texts(context: AppContext, parameters: EmbeddingParameters, caller: str) -> list[str]:
    inputs = parameters.inputs
    if len(texts := [given for given in inputs if isinstance(given, str)]) == len(inputs):
        return texts
    encoding = await context.state(_EmbeddingCache).vocabulary.get()
    return await context.threads.run(sum(map(len, inputs)), decode_ids, inputs, encoding, caller=caller)


async def _from_embedding_model(
    context: AppContext, access: ModelAccess, parameters: EmbeddingParameters, texts: list[str]
) -> tuple[str, list[Embedding]]:
    if not (embedder := await choose_encoder(context, access, parameters.model, "embed")):
        served = ", ".join(entry.id for entry in access.entries()) or "none is configured"
        rerankers = "".join(
            f" {entry.id} is a reranker." for entry in access.encoders() if entry.task == "rerank"
        )
        raise ApiError(
            f"No embedding model is loaded.{rerankers} Set embeddings.embedding_model_name in the config "
            "(or call /v1/model/embedding/load), or name a language model in `model` to pool from it: "
            f"{served}.",
            status=503,
            param="model",
            code="no_embedding_model",
        )
    parameters.check_dimensions(embedder.id, embedder.dimensions)
    prompts = embedder.launch_spec.model.prompts
    prompt = choose_prompt(embedder.id, prompts, parameters.prompt_name, parameters.input_type)
    with access.charging_encoder() as on_tokens:
        embeddings = await embedder.embed(texts, context.options.limits, prompt, access.identity, on_tokens)
    return embedder.id, embeddings


async def _from_language_model(
    context: AppContext, access: ModelAccess, parameters: EmbeddingParameters, texts: list[str]
) -> tuple[str, list[Embedding]]:
    pooling_configs, limits = context.state(_EmbeddingCache).pooling_configs, context.options.limits
    async with access.use(parameters.model) as model:
        parameters.check_dimensions(model.id, model.plan.spec.hidden_size)
        if model not in pooling_configs:
            pooling_configs[model] = await asyncio.to_thread(read_pooling_config, model)
        config = pooling_configs[model]
        if prompt := choose_prompt(model.id, config.prompts, parameters.prompt_name, parameters.input_type):
            texts = [prompt + text for text in texts]
        size_bytes = sum(len(text) + 1 for text in texts)
        requests = await context.threads.run(
            size_bytes, pooling_requests, texts, model, config, limits, caller=access.identity
        )
        return model.id, await pool(access, model, requests, parameters.cache_salt)


def _encode_response(
    parameters: EmbeddingParameters, model_id: str, embeddings: Sequence[Embedding]
) -> bytes:
    # Entries are encoded one at a time, so that no call holds the GIL for long.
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
