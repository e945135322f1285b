"""What Kobold's clients ask about a server before they generate."""

from typing import Literal

from fastapi import Request, Response

from backends.served_model import ServedModel
from endpoints.admin.access import ANY_KEY
from endpoints.admin.targets import AboutModel
from endpoints.admin.token_routes import answer_with_model, check_length
from endpoints.body import Body, describe_body, parse_body
from endpoints.kobold.generation_routes import extra_router, v1_router


class CountBody(AboutModel):
    prompt: str


class SoftPromptBody(Body):
    value: Literal[""] = ""


# Clients switch features on by these two versions: streaming, aborting, token counts, `memory`.
@v1_router.get("/info/version")
async def get_version() -> dict[str, str]:
    return {"result": "1.2.5"}


@extra_router.get("/version")
async def get_extra_version() -> dict[str, str]:
    return {"result": "KoboldCpp", "version": "1.74"}


@v1_router.get("/model", dependencies=ANY_KEY)
async def get_model(request: Request) -> Response:
    """The model that answers a request that names none."""
    return await answer_with_model(request, None, lambda model: {"result": f"gpuloom/{model.id}"}, 0)


@v1_router.get("/config/max_length", dependencies=ANY_KEY)
@v1_router.get("/config/max_context_length", dependencies=ANY_KEY)
@extra_router.get("/true_max_context_length", dependencies=ANY_KEY)
async def get_context_length(request: Request) -> Response:
    """Tokens of prompt and output in one request."""
    return await answer_with_model(request, None, lambda model: {"value": model.max_seq_len}, 0)


@extra_router.post("/tokencount", dependencies=ANY_KEY, openapi_extra=describe_body(CountBody))
async def count_tokens(request: Request) -> Response:
    """The ids of a prompt, and their number."""
    body = await parse_body(request, CountBody)

    def count(model: ServedModel) -> dict[str, object]:
        check_length(len(body.prompt), "characters", model, "prompt")
        ids = model.text.tokenizer.encode(body.prompt)
        return {"value": len(ids), "ids": ids}

    return await answer_with_model(request, body.model_name, count, len(body.prompt))


@v1_router.get("/config/soft_prompts_list")
async def list_soft_prompts() -> dict[str, list[str]]:
    """There are none."""
    return {"values": []}


@v1_router.get("/config/soft_prompt")
async def get_soft_prompt() -> dict[str, str]:
    return {"value": ""}


@v1_router.put("/config/soft_prompt", openapi_extra=describe_body(SoftPromptBody))
async def set_soft_prompt(request: Request) -> dict[str, str]:
    """Only "no soft prompt" can be chosen."""
    await parse_body(request, SoftPromptBody)
    return {}
