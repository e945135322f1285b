"""Turns text into a model's token ids, and back."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field, PlainValidator

from backends.serving.language_model import ServedModel
from backends.serving.registry import ModelRegistry
from endpoints.generation.models import AboutModel, first_loaded_id
from endpoints.generation.parameters import ChatParameters, Message
from endpoints.generation.prompts import conversation
from endpoints.generation.tokens import check_vocabulary
from endpoints.generation.validation import check_limits, refuse_unsupported
from endpoints.http.auth import ANY_KEY
from endpoints.http.body import describe_body, parse_body, validate
from endpoints.http.errors import ApiError
from endpoints.http.thread_pools import Offload
from loaders.tokenization.chat_template import ChatTemplateError
from loaders.tokenization.detokenizer import Detokenizer

router = APIRouter(dependencies=ANY_KEY)

# Clients count texts to learn how much to cut, so the limit lies well past the context.
_LEAST_LIMIT = 2**20
_LIMIT_PER_CONTEXT_TOKEN = 8


def _read_text(value: object) -> object:
    if not isinstance(value, str | list):
        raise ValueError("Input should be a string, or a list of chat messages")
    return value


class EncodeBody(AboutModel):
    text: Annotated[str | list[Any], PlainValidator(_read_text, json_schema_input_type=str | list[Message])]
    add_bos_token: bool = Field(default=True, description="Put BOS in front, if the model's prompts have it.")
    encode_special_tokens: bool = Field(default=True, description="False spells them out as plain text.")
    template_vars: dict[str, Any] = Field(
        default={}, validation_alias=AliasChoices("template_vars", "chat_template_kwargs")
    )


class DecodeBody(AboutModel):
    tokens: list[int] = Field(fail_fast=True)
    decode_special_tokens: bool = Field(default=True, description="False leaves them out.")


@router.post("/v1/token/encode", openapi_extra=describe_body(EncodeBody))
async def encode_tokens(request: Request) -> Response:
    """The ids of a text, or of messages rendered without the generation prompt."""
    body = await parse_body(request, EncodeBody)
    size_bytes = len(msgspec.json.encode([body.text, body.template_vars]))
    offload: Offload = request.app.state.offload
    limits = request.app.state.options.limits
    await offload.run(lambda: check_limits({"messages": body.text}, limits), size_bytes)
    return await answer_with_model(request, body.model_name, lambda model: _encode(body, model), size_bytes)


@router.post("/v1/token/decode", openapi_extra=describe_body(DecodeBody))
async def decode_tokens(request: Request) -> Response:
    """The text of token ids."""
    body = await parse_body(request, DecodeBody)
    return await answer_with_model(
        request, body.model_name, lambda model: _decode(body, model), len(body.tokens)
    )


async def answer_with_model(
    request: Request, name: str | None, work: Callable[[ServedModel], object], size_bytes: int
) -> Response:
    registry: ModelRegistry = request.app.state.registry
    offload: Offload = request.app.state.offload
    # Clients count tokens before each prompt, so this waits through a swap as the prompt would.
    async with registry.use(name or first_loaded_id(registry)) as model:
        content = await offload.run(lambda: msgspec.json.encode(work(model)), size_bytes)
    return Response(content, media_type="application/json")


def _encode(body: EncodeBody, model: ServedModel) -> dict[str, object]:
    text, may_add_bos = (body.text, True) if isinstance(body.text, str) else _render(body, model)
    check_length(len(text), "characters", model, "text")
    add_bos = None if body.add_bos_token and may_add_bos else False
    ids = model.text.tokenizer.encode(text, add_bos=add_bos, read_special=body.encode_special_tokens)
    return {"tokens": ids, "length": len(ids)}


def _render(body: EncodeBody, model: ServedModel) -> tuple[str, bool]:
    """The conversation's text, and whether its template leaves BOS to the tokenizer."""
    template = model.text.template
    if template is None:
        message = f"{model.id} has no chat template. Send text as a string, or set prompt_template."
        raise ApiError(message, param="text", code="no_chat_template")
    fields = {"messages": body.text}
    refuse_unsupported(fields)
    template, messages, tool_variables = conversation(validate(ChatParameters, fields), template, model, None)
    variables = {
        **model.text.default_variables,
        **body.template_vars,
        **tool_variables,
        **model.text.forced_variables,
    }
    try:
        text = template.render(messages, variables | {"add_generation_prompt": False})
    except ChatTemplateError as error:
        raise ApiError(str(error), param="text") from error
    return text, not template.from_model


def _decode(body: DecodeBody, model: ServedModel) -> dict[str, object]:
    check_length(len(body.tokens), "ids", model, "tokens")
    check_vocabulary(body.tokens, model, "tokens")
    tokenizer = model.text.tokenizer
    hidden_ids = frozenset() if body.decode_special_tokens else tokenizer.special_ids
    detokenizer = Detokenizer(tokenizer, hidden_ids=hidden_ids, opens_text=True)
    return {"text": "".join(map(detokenizer.add, body.tokens)) + detokenizer.finish()}


def check_length(length: int, unit: str, model: ServedModel, param: str) -> None:
    limit = max(_LEAST_LIMIT, _LIMIT_PER_CONTEXT_TOKEN * model.max_seq_len)
    if length > limit:
        raise ApiError(
            f"{param} has {length} {unit}, past the limit of {limit}. Send it in parts.", param=param
        )
