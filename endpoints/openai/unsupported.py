"""Parameters of OpenAI and TabbyAPI that gpuloom knows and does not act on.

Clients send many of them with every request, switched off. One that is switched on is refused, so
that nobody gets an answer that quietly lacks what they asked for.
"""

from collections.abc import Mapping
from typing import Any

from endpoints.errors import ApiError, quoted

# The spellings of a parameter (the first one sent decides; a dot reaches into an object), and the values
# besides null that mean "off". A parameter that only tunes one of these, such as mirostat_tau, needs no row.
_OFF_VALUES: Mapping[tuple[str, ...], tuple[object, ...]] = {
    ("suffix",): ("",),
    ("audio",): (),
    ("modalities",): (["text"], []),
    ("moderation",): (),
    ("prediction",): (),
    ("web_search_options",): (),
    ("store",): (False,),
    ("service_tier",): ("auto", "default"),
    ("prompt_cache_retention",): ("in_memory",),
    ("prompt_cache_options.mode",): ("implicit",),
    ("prompt_cache_options.ttl",): (),
    ("stream_options.include_obfuscation",): (False,),
    ("token_healing",): (False,),
    ("loop_detect_window",): (0,),
    ("skew",): (0,),
    ("mirostat_mode", "mirostat"): (0,),
    ("speculative_ngram",): (False,),
    ("generate_window",): (0,),
    ("prompt_template",): ("",),
}
_REMEDIES = {
    "speculative_ngram": "Leave it out, and set `draft_mode: ngram` under `draft_model:` in the config.",
}
_LEAVE_OUT = "Leave it out."


def unsupported(param: str, value: object, remedy: str = _LEAVE_OUT) -> ApiError:
    message = f"{param} is {quoted(value)}, which gpuloom does not support. {remedy}"
    return ApiError(message, param=param, code="unsupported_parameter")


def refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for spellings, off_values in _OFF_VALUES.items():
        name, value = _first_sent(fields, spellings)
        if value is not None and value not in off_values:
            raise unsupported(name, value, _REMEDIES.get(name, _LEAVE_OUT))

    if (best_of := fields.get("best_of")) not in (None, 1, fields.get("n")):
        raise unsupported("best_of", best_of, "Use n, and choose among the answers.")
    target = fields.get("adaptive_target")
    if target is not None and not (_is_number(target) and (target < 0 or target >= 1)):
        raise unsupported("adaptive_target", target)

    messages = fields.get("messages")
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(message, dict) and message.get("audio"):
            raise unsupported(f"messages[{index}].audio", message["audio"])


def _first_sent(fields: Mapping[str, Any], spellings: tuple[str, ...]) -> tuple[str, Any]:
    for name in spellings:
        outer, _, inner = name.partition(".")
        value = fields.get(outer)
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value is not None:
            return name, value
    return spellings[0], None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)
