"""The body of a request for embeddings, and its reply."""

import base64
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np
from pydantic import Field

from backends.embeddings.messages import Embedding
from backends.errors import GenerationError
from endpoints.body import Body
from endpoints.errors import ApiError
from endpoints.openai.parameters import TextsOrIds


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
