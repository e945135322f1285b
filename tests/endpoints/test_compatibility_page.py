"""Keeps docs/compatibility.md in step with the code, and with OpenAI's own package."""

import re
from pathlib import Path

from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params

from daemon.config.keys import IGNORED_KEYS
from endpoints.app import create_app
from endpoints.generation.parameters import ChatParameters, CompletionParameters
from endpoints.generation.validation import _OFF_VALUES

PAGE = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()


def statuses(*headings):
    """(first cell, name) -> the first word of its status. An empty first cell repeats the one above."""
    found, group = {}, ""
    for heading in headings:
        for row in re.findall(r"(?m)^\|(.*)\|$", PAGE.split(f"## {heading}\n")[1].split("\n## ")[0])[2:]:
            *first, names, status = row.split("|")
            group = (first[0].strip(" `") or group) if first else ""
            found |= {(group, name): re.match(r" (\w+)", status)[1] for name in re.findall(r"`(.+?)`", names)}
    return found


def test_the_ignored_keys_are_those_that_are_ignored():
    ignored = {
        ".".join(key) for key, status in statuses("TabbyAPI's config keys").items() if status == "Ignored"
    }
    assert ignored - {"developer.cuda_malloc_backend"} == IGNORED_KEYS.keys()


def test_every_parameter_of_openais_is_listed():
    kinds = (
        chat_params.CompletionCreateParamsStreaming,
        completion_create_params.CompletionCreateParamsStreaming,
        embedding_create_params.EmbeddingCreateParams,
    )
    listed = {name for _, name in statuses("OpenAI's parameters")}
    assert {name for kind in kinds for name in kind.__annotations__} - listed == set()


def test_every_field_and_every_refusal_is_listed():
    listed = {
        name: status for (_, name), status in statuses("OpenAI's parameters", "TabbyAPI's parameters").items()
    }
    fields = {*ChatParameters.model_fields, *CompletionParameters.model_fields}
    assert fields - listed.keys() == {
        "prompts",
        "lora",
        "cache_salt",
        "thinking_budget_tokens",
    }  # `prompt`, ours, vLLM's and llama.cpp's
    assert {listed[spellings[0]] for spellings in _OFF_VALUES if "." not in spellings[0]} == {"Refused"}


def test_every_listed_route_is_served():
    paths = create_app(context=None).openapi()["paths"]
    served = {*paths, "/docs", "/redoc", "/openapi.json"}
    listed = {name for (_, name), status in statuses("TabbyAPI's routes").items() if status != "Refused"}
    assert listed - served == set()
