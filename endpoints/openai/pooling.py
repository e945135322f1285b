"""Computes embeddings by pooling the last hidden states of a language model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from backends.protocol.messages import Embedding
from backends.protocol.requests import Pooling, Request
from backends.serving.language_model import ServedModel
from endpoints.generation.access import ModelAccess
from endpoints.generation.tokens import check_vocabulary, encode_within_context
from endpoints.http.errors import ApiError, over_limit, quoted
from loaders.files.model_folder import read_optional_json, read_text
from loaders.settings.limits import LimitSettings
from loaders.sources.encoder import read_prompts

_POOLINGS: dict[str, Pooling] = {"mean": "mean", "mean_tokens": "mean", "lasttoken": "last"}


@dataclass(frozen=True)
class PoolingConfig:
    pooling: Pooling
    closing_ids: list[int]  # The tokenizer appends these, and last-token pooling is trained on them.
    prompts: Mapping[str, str] = field(default_factory=dict)


class _TokenizerFile(msgspec.Struct):
    post_processor: dict[str, Any] | None = None


def read_pooling_config(model: ServedModel) -> PoolingConfig:
    """Reads the model's folder, so it must not run on the event loop."""
    closing_ids = _read_closing_ids(model.folder, model.text.tokenizer.eos_id)
    return PoolingConfig(_read_pooling(model), closing_ids, read_prompts(model.folder, model.id))


def pooling_requests(
    texts: Sequence[str], model: ServedModel, pooling_config: PoolingConfig, limits: LimitSettings
) -> list[Request]:
    tokenizer, requests, tokens = model.text.tokenizer, [], 0
    # As for a completion, an empty text starts a new document.
    openers = [token_id for token_id in (tokenizer.bos_id, tokenizer.eos_id) if token_id is not None]
    for index, text in enumerate(texts):
        ids = (encode_within_context(text, model, None, "input") + pooling_config.closing_ids) or openers[:1]
        if len(ids) > model.max_seq_len:
            raise _too_long(index, len(ids), model)
        if not ids:
            raise ApiError(f"input[{index}] makes no tokens.", param="input", code="invalid_value")
        check_vocabulary(ids, model, "input")
        if (tokens := tokens + len(ids)) > limits.max_request_tokens:
            raise over_limit("input has too many tokens", limits, "max_request_tokens", param="input")
        requests.append(Request(ids, max_tokens=0, pooling=pooling_config.pooling))
    return requests


async def pool(
    access: ModelAccess, model: ServedModel, requests: Sequence[Request], cache_salt: str
) -> list[Embedding]:
    vectors: dict[int, bytes] = {}
    with access.submit(model, requests, cache_salt) as generation:
        async for outputs in generation:
            for index, output in outputs:
                if output.embedding:
                    vectors[index] = output.embedding
                    access.record.charge(prompt_tokens=len(requests[index].prompt))
    return [Embedding(vectors[index], len(request.prompt)) for index, request in enumerate(requests)]


def _too_long(index: int, tokens: int, model: ServedModel) -> ApiError:
    return ApiError(
        f"input[{index}] has {tokens} tokens, but this model's maximum context length is "
        f"{model.max_seq_len} tokens. Shorten it, or raise max_seq_len.",
        param="input",
        code="context_length_exceeded",
    )


def _read_pooling(model: ServedModel) -> Pooling:
    config = read_optional_json(model.folder / "1_Pooling" / "config.json")
    # Older folders have a boolean for each mode. Newer ones have a name or a list of names.
    prefix = "pooling_mode_"
    switched_on = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    stated = config.get("pooling_mode") or switched_on or "mean"
    mode = stated[0] if isinstance(stated, list) and len(stated) == 1 else stated
    if not isinstance(mode, str) or mode not in _POOLINGS:
        raise ApiError(
            f"The 1_Pooling/config.json of {model.id} asks for {quoted(mode)}, but a language model is "
            "pooled only by mean or lasttoken. Load the folder as embeddings.embedding_model_name.",
            param="model",
            code="unsupported_feature",
        )
    return _POOLINGS[mode]


def _read_closing_ids(folder: Path, eos_id: int | None) -> list[int]:
    """Many folders set add_eos_token in tokenizer_config.json and leave it out of the post-processor."""
    path = folder / "tokenizer.json"
    if path.exists() and (closing_ids := _post_processor_suffix(path)):
        return closing_ids
    adds_eos = read_optional_json(folder / "tokenizer_config.json").get("add_eos_token")
    return [eos_id] if adds_eos and eos_id is not None else []


def _post_processor_suffix(path: Path) -> list[int]:
    processor = msgspec.json.decode(read_text(path), type=_TokenizerFile).post_processor or {}
    closing_ids: list[int] = []
    for stage in processor.get("processors", [processor]):
        if stage.get("type") == "TemplateProcessing":
            text_index = next(index for index, piece in enumerate(stage["single"]) if "Sequence" in piece)
            for piece in stage["single"][text_index + 1 :]:
                closing_ids += stage["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    return closing_ids
