"""Checks on a request's decoded JSON, which run before pydantic or any other work on it.

These enforce the configured limits, and reject parameters that gpuloom knows but does not implement. Values
of the wrong type pass here, and pydantic reports them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from endpoints.generation.parameters import BUDGET_ALIASES
from endpoints.generation.sampling import read_breakers, without_disabled_samplers
from endpoints.http.errors import ApiError, over_limit, quoted
from endpoints.http.limits import check_json_size
from loaders.settings.limits import LimitSettings

Measure = Callable[[object], float]


def _number(value: object) -> float:
    return value if isinstance(value, int | float) else 0


def _entries(value: object) -> int:
    return len(value) if isinstance(value, list | dict) else 0


def _listed_ids(value: object) -> int:
    return value.count(",") + 1 if isinstance(value, str) else _entries(value)


def _prompts(value: object) -> int:
    return len(value) if isinstance(value, list) and value and not isinstance(value[0], int) else 1


def _longest_string(value: object) -> int:
    entries = value if isinstance(value, list) else [value]
    return max((len(entry) for entry in entries if isinstance(entry, str)), default=0)


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while containers := [node for node in level if isinstance(node, list | dict)]:
        depth += 1
        level = [
            child for node in containers for child in (node.values() if isinstance(node, dict) else node)
        ]
    return depth


_TEXT_LISTS = ("stop", "stop_sequence", "dry_sequence_breakers")
_ALLOWED = ("allowed_tokens", "allowed_token_ids")

# Each row has a key of `limits`, the fields that it bounds, how to measure them, and the error's wording.
_LIMITS: tuple[tuple[str, tuple[str, ...], Measure, str], ...] = (
    ("max_choices", ("n",), _number, "is {}"),
    ("max_sequences", ("prompt",), _prompts, "holds {} prompts"),
    ("max_messages", ("messages",), _entries, "has {} entries"),
    ("max_tokens", ("max_tokens", "max_completion_tokens", "max_length"), _number, "is {}"),
    ("max_top_logprobs", ("logprobs", "top_logprobs"), _number, "is {}"),
    ("max_stops", _TEXT_LISTS, _entries, "has {} entries"),
    ("max_stop_characters", _TEXT_LISTS, _longest_string, "holds a string of {} characters"),
    ("max_biased_tokens", ("logit_bias",), _entries, "has {} entries"),
    ("max_biased_tokens", ("banned_tokens", "custom_token_bans", *_ALLOWED), _listed_ids, "has {} entries"),
    ("max_schema_depth", ("response_format", "json_schema", "tools", "functions"), _depth, "is {} deep"),
)


# Maps a parameter's aliases to its "off" values besides null. The first alias sent decides, and a dot selects
# a nested field. Fields that only tune one of these, such as mirostat_tau, need no row, and nor do
# hints such as `store` and `prediction`, since an answer is right without them.
_OFF_VALUES: Mapping[tuple[str, ...], tuple[object, ...]] = {
    ("audio",): (),
    ("modalities",): (["text"], []),
    ("moderation",): (),
    ("web_search_options",): (),
    ("structured_outputs.structural_tag",): ("",),
    ("structured_outputs.disable_additional_properties",): (False,),
    ("structured_outputs.disable_any_whitespace",): (False,),
    ("structured_outputs.whitespace_pattern", "guided_whitespace_pattern"): (),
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
    "structured_outputs.disable_additional_properties": "Put `additionalProperties: false` in the schema.",
    "structured_outputs.disable_any_whitespace": "Set `whitespace_flexible` in the schema's `x-guidance`.",
    **dict.fromkeys(
        ("structured_outputs.whitespace_pattern", "guided_whitespace_pattern"),
        "Set `whitespace_pattern` in the schema's `x-guidance`.",
    ),
}
_LEAVE_OUT = "Leave it out."


def check_limits(fields: Mapping[str, Any], limits: LimitSettings) -> None:
    fields = without_disabled_samplers(fields)
    with suppress(KeyError, ValueError):
        fields["dry_sequence_breakers"] = read_breakers(fields["dry_sequence_breakers"])
    for key, names, measure, wording in _LIMITS:
        for name in names:
            if name in fields and (size := measure(fields[name])) > getattr(limits, key):
                raise over_limit(f"{name} {wording.format(quoted(size))}", limits, key, param=name)

    _check_json_in_strings(fields, limits)

    # Every choice sends its own copy of these lists to the worker.
    choices = max(_number(fields.get("n")), 1) * _prompts(fields.get("prompt"))
    for name in (*_ALLOWED, "dry_sequence_breakers"):
        if fields.get(name) and (size := choices * _listed_ids(fields[name])) > limits.max_request_tokens:
            problem = f"{name} comes to {quoted(size)} tokens over all choices"
            raise over_limit(problem, limits, "max_request_tokens", param=name)


def _check_json_in_strings(fields: Mapping[str, Any], limits: LimitSettings) -> None:
    """Schemas and tool arguments may be JSON inside strings, which the check on the body skips."""
    values = 0
    for param, text in _json_strings(fields):
        if isinstance(text, str):
            size = check_json_size(text.encode(errors="replace"), limits, f"The JSON text in {param}")
            if param != "messages" and size.depth > limits.max_schema_depth:
                raise over_limit(f"{param} is {size.depth} deep", limits, "max_schema_depth", param=param)
            if (values := values + size.values) > limits.max_json_values:
                problem = f"The JSON texts in {param} have too many keys and values"
                raise over_limit(problem, limits, "max_json_values", param=param)


def _json_strings(fields: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    yield "json_schema", fields.get("json_schema")
    for name in ("json_schema", "schema"):
        yield "response_format", _member(fields.get("response_format"), name)
    for message in _items(fields.get("messages")):
        functions = [_member(call, "function") for call in _items(_member(message, "tool_calls"))]
        for function in (*functions, _member(message, "function_call")):
            yield "messages", _member(function, "arguments")


def _member(value: object, name: str) -> object:
    return value.get(name) if isinstance(value, dict) else None


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def unsupported(param: str, value: object, remedy: str = _LEAVE_OUT) -> ApiError:
    message = f"{param} is {quoted(value)}, which gpuloom does not support. {remedy}"
    return ApiError(message, param=param, code="unsupported_parameter")


def reject_unsupported(fields: Mapping[str, Any]) -> None:
    """Clients send many of these switched off, which is fine. One that is on must not be ignored."""
    for aliases, off_values in _OFF_VALUES.items():
        name, value = _first_sent(fields, aliases)
        if value is not None and value not in off_values:
            raise unsupported(name, value, _REMEDIES.get(name, _LEAVE_OUT))

    if (best_of := fields.get("best_of")) not in (None, 1, fields.get("n")):
        raise unsupported("best_of", best_of, "Use n, and choose among the answers.")
    target = fields.get("adaptive_target")
    if target is not None and not (isinstance(target, int | float) and (target < 0 or target >= 1)):
        raise unsupported("adaptive_target", target)

    messages = fields.get("messages")
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(message, dict) and message.get("audio"):
            raise unsupported(f"messages[{index}].audio", message["audio"])


def _first_sent(fields: Mapping[str, Any], aliases: tuple[str, ...]) -> tuple[str, Any]:
    for name in aliases:
        outer, _, inner = name.partition(".")
        value = fields.get(outer)
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value is not None:
            return name, value
    return aliases[0], None


def reject_completion_fields(fields: Mapping[str, Any]) -> None:
    if fields.get("suffix") not in (None, ""):
        raise ApiError("suffix works only on /v1/completions.", param="suffix", code="unsupported_parameter")


def reject_chat_fields(fields: Mapping[str, Any]) -> None:
    """Rejects fields that only a chat completion can honour."""
    reasoning = fields.get("reasoning")
    budgets = {name: fields.get(name) for name in BUDGET_ALIASES}
    budgets["reasoning.max_tokens"] = reasoning.get("max_tokens") if isinstance(reasoning, dict) else None
    choices = {name: fields.get(name) for name in ("tool_choice", "function_call")}
    switched_on = [
        *(name for name in ("tools", "functions") if fields.get(name)),
        *(name for name, choice in choices.items() if choice not in (None, "none", "auto")),
        *(name for name, tokens in budgets.items() if isinstance(tokens, int | float) and tokens >= 0),
    ]
    if switched_on:
        param = switched_on[0]
        raise ApiError(
            f"{param} works only on /v1/chat/completions.", param=param, code="unsupported_parameter"
        )
