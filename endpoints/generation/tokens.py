"""Holds a client's tokens to the model's vocabulary and context."""

from collections.abc import Collection

from backends.serving.language_model import ServedModel
from endpoints.http.errors import ApiError, quoted

# A text up to this long is always counted in full. A longer one is refused once a prefix of it overflows.
_COUNTED_CHARACTERS = 2**18
# Cutting a text changes only the few tokens at the cut.
_CUT_SLACK_TOKENS = 64


def check_vocabulary(ids: Collection[int], model: ServedModel, param: str) -> None:
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < model.vocab_size:
            raise ApiError(
                f"{param} holds the token id {quoted(extreme)}, "
                f"but the ids of {model.id} go from 0 to {model.vocab_size - 1}.",
                param=param,
                code="invalid_value",
            )


def encode_within_context(text: str, model: ServedModel, add_bos: bool | None, param: str) -> list[int]:
    tokenizer = model.text.tokenizer
    characters = max(_COUNTED_CHARACTERS, 8 * model.max_seq_len)
    while characters < len(text):
        tokens = len(tokenizer.encode(text[:characters])) - _CUT_SLACK_TOKENS
        if tokens > model.max_seq_len:
            raise too_long(f"more than {tokens}", model, param)
        characters *= 2
    return tokenizer.encode(text, add_bos=add_bos)


def too_long(tokens: str, model: ServedModel, param: str) -> ApiError:
    return ApiError(
        f"The prompt has {tokens} tokens, but this model's maximum context length is "
        f"{model.max_seq_len} tokens, output included. Shorten the prompt, or raise max_seq_len.",
        param=param,
        code="context_length_exceeded",
    )
