"""Tokenizes and detokenizes text."""

from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field, PlainValidator

from backends.serving.language_model import ServedModel
from endpoints.generation.context import app_context
from endpoints.generation.images.loading import ImageLoader
from endpoints.generation.images.placement import ChatImages
from endpoints.generation.models import ModelSelector, use_model
from endpoints.generation.parameters import ChatParameters, Message
from endpoints.generation.prompts import expand_images, render_chat
from endpoints.generation.tokens import check_length, check_vocabulary
from endpoints.generation.validation import check_limits, reject_unsupported
from endpoints.http.auth import ANY_KEY, caller_of
from endpoints.http.body import describe_body, parse_body, validate
from endpoints.http.errors import ApiError
from endpoints.http.responses import json_response
from loaders.settings.limits import LimitSettings
from loaders.tokenization.detokenizer import Detokenizer

router = APIRouter(dependencies=ANY_KEY)


def _read_text(value: object) -> object:
    if not isinstance(value, str | list):
        raise ValueError("Input should be a string, or a list of chat messages")
    return value


class EncodeBody(ModelSelector):
    text: Annotated[str | list[Any], PlainValidator(_read_text, json_schema_input_type=str | list[Message])]
    add_bos_token: bool = Field(default=True, description="Put BOS in front, if the model's prompts have it.")
    encode_special_tokens: bool = Field(default=True, description="False encodes them as plain text.")
    template_vars: dict[str, Any] = Field(
        default={}, validation_alias=AliasChoices("template_vars", "chat_template_kwargs")
    )


class DecodeBody(ModelSelector):
    tokens: list[int] = Field(fail_fast=True)
    decode_special_tokens: bool = Field(default=True, description="False leaves them out.")


@router.post("/v1/token/encode", openapi_extra=describe_body(EncodeBody))
async def encode_tokens(request: Request) -> Response:
    """Tokenizes a text, or chat messages rendered without the generation prompt."""
    body = await parse_body(request, EncodeBody)
    context, size_bytes = app_context(request), len(msgspec.json.encode([body.text, body.template_vars]))
    limits, caller = context.options.limits, caller_of(request).identity
    chat = await context.threads.run(size_bytes, _read_chat, body, limits, caller=caller)
    async with use_model(request, body.model_name) as model:
        with ImageLoader(context, caller) as loader:
            images = await loader.open(chat.messages, model, "text") if chat else None
            return await context.threads.run(
                size_bytes, _encode, body, chat, images, model, caller=caller, may_grow=bool(images)
            )


@router.post("/v1/token/decode", openapi_extra=describe_body(DecodeBody))
async def decode_tokens(request: Request) -> Response:
    """Turns token ids into text."""
    body = await parse_body(request, DecodeBody)
    context, caller = app_context(request), caller_of(request).identity
    async with use_model(request, body.model_name) as model:
        return await context.threads.run(len(body.tokens), _decode, body, model, caller=caller)


def _read_chat(body: EncodeBody, limits: LimitSettings) -> ChatParameters | None:
    if isinstance(body.text, str):
        return None
    fields = {"messages": body.text, "template_vars": body.template_vars, "add_generation_prompt": False}
    check_limits(fields, limits)
    reject_unsupported(fields)
    return validate(ChatParameters, fields)


def _encode(
    body: EncodeBody, chat: ChatParameters | None, images: ChatImages | None, model: ServedModel
) -> Response:
    text, may_add_bos = _render(chat, images, model) if chat else (str(body.text), True)
    check_length(len(text), "characters", model, "text")
    text = expand_images(text, images, model, "text")
    add_bos, control_tokens = None if body.add_bos_token and may_add_bos else False, model.text.control_tokens
    if body.encode_special_tokens:
        ids = control_tokens.encode(text, add_bos=add_bos)
    else:
        ids = model.text.tokenizer.encode(control_tokens.unescape(text), add_bos=add_bos, read_special=False)
    return json_response({"tokens": ids, "length": len(ids)})


def _render(chat: ChatParameters, images: ChatImages | None, model: ServedModel) -> tuple[str, bool]:
    """Returns the rendered chat, and whether the template leaves BOS for the tokenizer to add."""
    if model.text.template is None:
        message = f"{model.id} has no chat template. Send text as a string, or set prompt_template."
        raise ApiError(message, param="text", code="no_chat_template")
    text, template = render_chat(chat, model, None, images, "text")
    return text, not template.from_model


def _decode(body: DecodeBody, model: ServedModel) -> Response:
    check_length(len(body.tokens), "ids", model, "tokens")
    check_vocabulary(body.tokens, model, "tokens")
    tokenizer = model.text.tokenizer
    hidden_ids = frozenset() if body.decode_special_tokens else tokenizer.special_ids
    detokenizer = Detokenizer(tokenizer, hidden_ids=hidden_ids, opens_text=True)
    return json_response({"text": "".join(map(detokenizer.add, body.tokens)) + detokenizer.finish()})
