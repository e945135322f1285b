"""The fields of a request that change what the model computes: guidance, and the choice of an adapter."""

from typing import Annotated, Literal

from msgspec.structs import replace
from pydantic import AliasChoices, Field, PlainValidator

from backends.requests import NO_ADAPTER, Guidance, Request
from backends.served_model import ServedModel
from endpoints.body import Body, EmptyIsUnset
from endpoints.errors import ApiError, quoted
from endpoints.openai.vocabulary import check_vocabulary, encode_within_context
from loaders.planning.plan import PAGE_TOKENS


def _read_lora(value: object) -> object:
    if isinstance(value, str) or value is False or value is None:
        return value
    raise ValueError("Input should be an adapter's name, or false")


_AdapterName = str | Literal[False] | None


class VariationParameters(Body):
    model: str | None = Field(default=None, max_length=1024)
    lora: Annotated[
        _AdapterName, PlainValidator(_read_lora, json_schema_input_type=_AdapterName), EmptyIsUnset
    ] = Field(default=None, description="One loaded adapter, or false for none. Unset: all that are active")
    cfg_scale: float = Field(
        default=1.0, ge=-100, le=100, validation_alias=AliasChoices("cfg_scale", "guidance_scale")
    )
    negative_prompt: Annotated[str | None, EmptyIsUnset] = None


def negative_ids(parameters: VariationParameters, model: ServedModel) -> list[int]:
    """Empty if there is no negative prompt, or no guidance."""
    if parameters.cfg_scale == 1 or not parameters.negative_prompt:
        return []
    ids = encode_within_context(parameters.negative_prompt, model, None, "negative_prompt")
    check_vocabulary(ids, model, "negative_prompt")
    return ids


def vary(
    request: Request, parameters: VariationParameters, model: ServedModel, negative: list[int]
) -> Request:
    if (adapter := _choose_adapter(parameters, model)) is not None:
        request = replace(request, adapter=adapter)
    if parameters.cfg_scale == 1 or request.max_tokens == 0:
        return request
    negative = negative or request.prompt[-1:]  # as in transformers
    # Each of the two may leave most of its last page empty.
    shared_room = (model.cache_tokens - len(request.prompt) - len(negative)) // 2 - PAGE_TOKENS
    room = min(request.max_tokens, model.max_seq_len - len(negative), shared_room)
    if room < max(1, request.min_tokens):
        raise ApiError(
            f"The prompt has {len(request.prompt)} tokens and the negative prompt {len(negative)}. Each "
            f"needs room for the output within {model.max_seq_len} tokens, and both within the cache of "
            f"{model.cache_tokens}. Shorten them, or set use_cfg: true.",
            param="negative_prompt",
            code="context_length_exceeded",
        )
    return replace(request, max_tokens=room, guidance=Guidance(parameters.cfg_scale, negative))


def _choose_adapter(parameters: VariationParameters, model: ServedModel) -> str | None:
    names = [adapter.name for adapter in model.plan.architecture.adapters]
    by_model = None
    if parameters.model not in (model.id, *model.settings.aliases):
        spellings = ((name, f"{owner}{name}") for name in names for owner in _prefixes(model))
        by_model = next((name for name, spelling in spellings if spelling == parameters.model), None)
    if parameters.lora is None:
        return by_model
    if by_model and by_model != parameters.lora:
        raise ApiError(
            f"model names the adapter {quoted(by_model)}, but lora is {quoted(parameters.lora)}.",
            param="lora",
        )
    if parameters.lora and parameters.lora not in names:
        loaded = f"It has: {', '.join(names)}." if names else "It has none."
        raise ApiError(
            f"{model.id} has no adapter {quoted(parameters.lora)}. {loaded}",
            param="lora",
            code="invalid_value",
        )
    return parameters.lora or NO_ADAPTER


def _prefixes(model: ServedModel) -> list[str]:
    return ["", *(f"{name}:" for name in (model.id, *model.settings.aliases))]
