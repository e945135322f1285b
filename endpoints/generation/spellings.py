"""Translates the names that vLLM, SGLang, llama.cpp, Ollama and others have for our parameters.

Clients such as SillyTavern send one value under every server's name, so our own name wins.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from endpoints.generation.parameters import ChatParameters, CompletionParameters, field_aliases
from endpoints.generation.request import GenerationRequest
from endpoints.http.errors import ApiError, quoted

_NOT_A_WORD = re.compile(r"[^\w\x80-\U0010ffff]")
_MAX_CHOICE_CHARACTERS = 2**18
_UNSET: tuple[object, ...] = (None, "", [], {})


def _as_is(value: Any) -> Any:
    return value


def _unless_negative(value: Any) -> Any:
    return None if isinstance(value, int) and value < 0 else value


def _unless_zero(value: Any) -> Any:
    return value or None


def _only(kind: type) -> Callable[[Any], Any]:
    return lambda value: value if isinstance(value, kind) else None


def _one_of(choices: Any) -> str:
    if not isinstance(choices, list) or not all(isinstance(choice, str) for choice in choices):
        raise ValueError("Input should be a list of strings")
    if len(choices) + sum(map(len, choices)) > _MAX_CHOICE_CHARACTERS:
        raise ValueError(f"The choices may have {_MAX_CHOICE_CHARACTERS} characters in all")
    escaped = (_NOT_A_WORD.sub(lambda found: f"\\x{ord(found[0]):02x}", choice) for choice in choices)
    return f"({'|'.join(escaped)})"


def _ollama_format(value: Any) -> Any:
    return {"type": "object"} if value == "json" else value if isinstance(value, dict) else None


def _is_thinking(kind: Any) -> bool | None:
    return kind != "disabled" if kind in ("enabled", "adaptive", "disabled") else None


# Each row has our field, other servers' paths for it, and the conversion, whose None means unset.
_Row = tuple[str, tuple[str, ...], Callable[[Any], Any]]
_COMMON: tuple[_Row, ...] = (
    ("json_schema", ("guided_json", "structured_outputs.json"), _as_is),
    ("json_schema", ("structured_outputs.json_object",), lambda is_on: {"type": "object"} if is_on else None),
    ("json_schema", ("format",), _ollama_format),
    ("regex_pattern", ("guided_regex", "structured_outputs.regex", "regex"), _as_is),
    ("regex_pattern", ("guided_choice", "structured_outputs.choice"), _one_of),
    ("grammar_string", ("guided_grammar", "structured_outputs.grammar", "grammar", "ebnf"), _as_is),
    ("max_tokens", ("max_new_tokens", "max_output_tokens", "n_predict", "num_predict"), _unless_negative),
    ("min_tokens", ("min_new_tokens",), _as_is),
    ("stop", ("stop_sequences", "stopping_strings"), _as_is),
    ("seed", ("random_seed", "sampler_seed"), _as_is),
    ("repetition_penalty", ("repeat_penalty",), _unless_zero),
    ("penalty_range", ("repeat_last_n",), _as_is),
    ("tfs", ("tfs_z",), _as_is),
)
_CHAT_ONLY: tuple[_Row, ...] = (
    ("enable_thinking", ("think",), _only(bool)),
    ("enable_thinking", ("thinking.type",), _is_thinking),
    ("reasoning_effort", ("think",), _only(str)),
    ("thinking_budget_tokens", ("thinking.budget_tokens",), _as_is),
)
_COMPLETION_ONLY: tuple[_Row, ...] = (("add_bos_token", ("add_special_tokens",), _as_is),)
# These are sent beside the field that they add to.
_ADDITIONS = {"stop_token_ids": "stop", "bad_words": "banned_strings"}
_OLLAMA_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "tfs_z", "seed", "stop", "num_predict"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
)


def translate_spellings(request: GenerationRequest, *, is_chat: bool) -> GenerationRequest:
    """The result's `names` lead back to what the client sent, for errors."""
    kind = ChatParameters if is_chat else CompletionParameters
    fields, names = dict(request.fields), dict(request.names)

    def offer(name: str, path: str, value: Any) -> None:
        if value is not None and all(fields.get(alias) in _UNSET for alias in field_aliases(kind, name)):
            fields[name], names[name] = value, names.get(path, path)

    for name in _OLLAMA_OPTIONS if "options" in fields else ():
        offer(name, f"options.{name}", _find(fields, f"options.{name}"))
    if fields.get("repeat_last_n") == 0:  # In llama.cpp and Ollama, this switches the penalty off.
        fields.pop("repeat_penalty", None)
    for name, paths, convert in (*_COMMON, *(_CHAT_ONLY if is_chat else _COMPLETION_ONLY)):
        for path in paths:
            if (value := _find(fields, path)) not in _UNSET:
                try:
                    offer(name, path, convert(value))
                except ValueError as error:
                    message = f"{path} is {quoted(value)}. {error}."
                    raise ApiError(message, param=path, code="invalid_value") from None
    for name, path, value in _derived_fields(fields):
        offer(name, path, value)

    for path, name in _ADDITIONS.items():
        if (added := fields.get(path)) not in _UNSET:
            sent = (fields[alias] for alias in field_aliases(kind, name) if fields.get(alias) not in _UNSET)
            if (own := next(sent, None)) is None:
                names[name] = path
            fields[name] = _as_list(own) + _as_list(added)
    if request.fields.get("json_schema") in _UNSET and fields.get("json_schema") not in _UNSET:
        _keep_one_schema(fields)
    return replace(request, fields=fields | _respelled_values(fields), names=names)


def _find(fields: Mapping[str, Any], path: str) -> Any:
    outer, _, inner = path.partition(".")
    value = fields.get(outer)
    return (value.get(inner) if isinstance(value, dict) else None) if inner else value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _derived_fields(fields: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yields our field, the client's and the value, where one of llama.cpp's fields sets two of ours."""
    spread, temperature = fields.get("dynatemp_range"), fields.get("temperature", 1.0)
    if isinstance(spread, int | float) and isinstance(temperature, int | float) and 0 < spread <= 10:
        yield "min_temp", "dynatemp_range", max(min(temperature, 10) - spread, 0)
        yield "max_temp", "dynatemp_range", min(max(min(temperature, 10), 0) + spread, 10)
    if fields.get("n_probs") and fields.get("logprobs") is None:
        yield "logprobs", "n_probs", True
        yield "top_logprobs", "n_probs", fields["n_probs"]


def _keep_one_schema(fields: dict[str, Any]) -> None:
    """vLLM's clients often send `response_format` too: to repeat the schema, or just to ask for JSON."""
    if _find(fields, "response_format.json_schema") or _find(fields, "response_format.schema"):
        del fields["json_schema"]
    elif _find(fields, "response_format.type") in ("json", "json_object"):
        del fields["response_format"]


def _respelled_values(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Covers the fields that have our name elsewhere, but another form."""
    changes: dict[str, Any] = {}
    if fields.get("tool_choice") == "any":
        changes["tool_choice"] = "required"
    pairs = fields.get("logit_bias")
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        changes["logit_bias"] = {str(token): -100 if bias is False else bias for token, bias in pairs}
    match fields.get("messages"):
        case [*_, {"role": "assistant", "prefix": True}] if fields.get("add_generation_prompt") is None:
            changes |= {"continue_final_message": True, "add_generation_prompt": False}
    return changes
