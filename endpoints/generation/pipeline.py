"""From a request's body to a job that is ready for its model: what every route that generates does."""

import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fastapi import Request

from backends.serving.language_model import ServedModel
from backends.serving.registry import ModelRegistry
from endpoints.generation.inline_loading import load_inline
from endpoints.generation.outputs import Job
from endpoints.generation.parameters import ChatParameters, GenerationParameters
from endpoints.generation.presets import Presets
from endpoints.generation.validation import check_limits, refuse_chat_fields, refuse_unsupported
from endpoints.http.body import decode_object, read_body, validate
from endpoints.http.context import HttpOptions
from endpoints.http.errors import ApiError
from endpoints.http.keys import Keys
from endpoints.http.logs import redact_keys
from endpoints.http.origins import is_foreign_page
from endpoints.http.thread_pools import Offload
from loaders.settings.limits import LimitSettings

logger = logging.getLogger(__name__)

Fields = dict[str, Any]
Parameters = TypeVar("Parameters", bound=GenerationParameters)


@dataclass(frozen=True)
class Received(Generic[Parameters]):
    """The body itself is let go, as the request may wait for long."""

    parameters: Parameters
    body_bytes: int
    at_s: float


async def receive(
    request: Request, kind: type[Parameters], translate: Callable[[Fields], Fields] = lambda fields: fields
) -> Received[Parameters]:
    """`translate` turns another API's fields into ours, before presets and limits see them."""
    state = request.app.state
    options: HttpOptions = state.options
    offload: Offload = state.offload
    presets: Presets | None = state.presets
    content = await read_body(request)

    def parse() -> Parameters:
        if kind is ChatParameters and options.log_chat_requests:
            logger.info("Chat request: %r", redact_keys(content.decode(errors="replace"), state.keys))
        fields = translate(decode_object(content, options.limits))
        if presets:
            fields = presets.apply(fields)
        check_limits(fields, options.limits)
        refuse_unsupported(fields)
        if kind is not ChatParameters:
            refuse_chat_fields(fields)
        return validate(kind, fields)

    return Received(await offload.run(parse, len(content)), len(content), time.monotonic())


@asynccontextmanager
async def prepared_job(
    request: Request,
    received: Received[Parameters],
    prepare: Callable[[Parameters, ServedModel, LimitSettings], Job],
) -> AsyncIterator[tuple[Job, ServedModel]]:
    """Waits for the model, which counts as in use until the block ends."""
    registry: ModelRegistry = request.app.state.registry
    limits: LimitSettings = request.app.state.options.limits
    offload: Offload = request.app.state.offload
    parameters = received.parameters
    if not is_foreign_page(request):  # with keys off, it would pass for an admin
        await load_inline(request, parameters.model)
    async with registry.use(parameters.model) as model:
        if not model.plan.spec.has_lm_head:
            message = f"{model.id} has no lm_head, so it cannot generate text. Use it with /v1/embeddings."
            raise ApiError(message, param="model", code="unsupported_feature")
        job = await offload.run(
            lambda: prepare(parameters, model, limits),
            (received.body_bytes + len(parameters.negative_prompt or "")) * parameters.n,
            may_wait=_may_have_grammar(parameters),
        )
        yield job, model


def _may_have_grammar(parameters: GenerationParameters) -> bool:
    has_tools = isinstance(parameters, ChatParameters) and (parameters.tools or parameters.functions)
    return bool(has_tools or parameters.has_format)


def log_job(request: Request, job: Job, reply_id: str) -> None:
    """`%r` escapes line breaks and terminal codes, so a client's text cannot pass for a line of the log."""
    options: HttpOptions = request.app.state.options
    keys: Keys | None = request.app.state.keys
    for choice in job.choices[:: job.choices_per_prompt]:
        prompt, asked = choice.prompt, choice.request
        if options.log_prompt:
            shown = prompt.ids if prompt.text is None else redact_keys(prompt.text, keys)
            logger.info("%s prompt: %r", reply_id, shown)
        if options.log_generation_params:
            logger.info(
                "%s parameters: n=%d, max_tokens=%d, min_tokens=%d, stop=%r, %r",
                reply_id,
                job.choices_per_prompt,
                asked.max_tokens,
                asked.min_tokens,
                [*(redact_keys(stop, keys) for stop in choice.stops), *sorted(asked.stop_token_ids)],
                asked.sampling,
            )
