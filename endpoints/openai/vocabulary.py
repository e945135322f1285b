"""Checks token ids that a client sent."""

from collections.abc import Collection

from backends.served_model import ServedModel
from endpoints.errors import ApiError, quoted


def check_vocabulary(ids: Collection[int], model: ServedModel, param: str) -> None:
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < model.vocab_size:
            raise ApiError(
                f"{param} holds the token id {quoted(extreme)}, "
                f"but the ids of {model.id} go from 0 to {model.vocab_size - 1}.",
                param=param,
                code="invalid_value",
            )
