"""Checks a client's tokens against the model's vocabulary and context length."""

from collections.abc import Collection

from backends.serving.language_model import ServedModel
from endpoints.http.errors import ApiError, ContextLengthError, quoted

# Clients tokenize a text to learn how much to trim, so this limit is well above the context length.
_MIN_LENGTH_LIMIT = 2**20
_LIMIT_PER_CONTEXT_TOKEN = 8
# A text up to this length is always tokenized in full. A longer one is rejected once a prefix overflows.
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
    """Control tokens are read as such, unless they have been escaped."""
    encode = model.text.control_tokens.encode
    characters = max(_COUNTED_CHARACTERS, 8 * model.max_seq_len)
    while characters < len(text):
        tokens = len(encode(text[:characters])) - _CUT_SLACK_TOKENS
        if tokens > model.max_seq_len:
            raise context_length_error(tokens, model, param, is_exact=False)
        characters *= 2
    return encode(text, add_bos=add_bos)


def context_length_error(tokens: int, model: ServedModel, param: str, *, is_exact: bool = True) -> ApiError:
    counted = str(tokens) if is_exact else f"more than {tokens}"
    return ContextLengthError(
        f"The prompt has {counted} tokens, but this model's maximum context length is "
        f"{model.max_seq_len} tokens, output included. Shorten the prompt, or raise max_seq_len.",
        param=param,
        tokens=tokens,
        max_tokens=model.max_seq_len - 1,
    )


def length_limit(model: ServedModel) -> int:
    return max(_MIN_LENGTH_LIMIT, _LIMIT_PER_CONTEXT_TOKEN * model.max_seq_len)


def check_length(length: int, unit: str, model: ServedModel, param: str) -> None:
    if length > (limit := length_limit(model)):
        raise ApiError(
            f"{param} has {length} {unit}, past the limit of {limit}. Send it in parts.", param=param
        )
