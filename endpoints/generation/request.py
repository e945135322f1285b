"""The request that every protocol translates its own into."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from endpoints.http.body import Body
from endpoints.http.errors import ApiError

# Quoted text is the client's own, so it is matched only to be skipped. The bounds keep the search linear.
_QUOTE = r"""'(?:[^'\\]|\\.){0,256}'|"(?:[^"\\]|\\.){0,256}\""""
_QUOTE_OR_PATH = re.compile(rf"(?<!\w)(?:{_QUOTE}|\w+(?:\[\d+\]|\.\w+){{0,16}})")


@dataclass(frozen=True)
class GenerationRequest:
    """`fields` is the JSON body of a chat or text completion. Presets, limits and validation apply to it.

    `names` maps paths in `fields` to the caller's own, such as "messages[2]" to "input[3]". An entry also
    covers the paths below it, and the longest one wins.
    """

    fields: dict[str, Any]
    names: Mapping[str, str] = field(default_factory=dict)
    recalled_bytes: int = 0  # The size of what `fields` has from earlier requests, and not from the body.


def extra_fields(body: Mapping[str, Any], schema: type[Body]) -> dict[str, Any]:
    """Returns the fields that a protocol does not define, such as samplers, to be passed on as they are."""
    return {name: value for name, value in body.items() if name not in schema.model_fields}


def use_callers_names(error: ApiError, names: Mapping[str, str]) -> None:
    """Renames the fields in an error. A plain word, such as "messages", is a field only if it comes first."""

    def rename(match: re.Match[str]) -> str:
        is_plain_word = match[0].isalpha() and not (match.start() == 0 and match[0] == error.param)
        return match[0] if is_plain_word else _callers_name(match[0], names)

    if names:
        error.args = (_QUOTE_OR_PATH.sub(rename, str(error)),)
        error.param = error.param and _callers_name(error.param, names)


def _callers_name(path: str, names: Mapping[str, str]) -> str:
    for end in range(len(path), 0, -1):
        if path[end : end + 1] in ("", ".", "[") and path[:end] in names:
            return names[path[:end]] + path[end:]
    return path
