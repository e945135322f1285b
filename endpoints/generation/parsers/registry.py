"""Chooses how a model is told of tools, and how it writes its calls."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from endpoints.generation.parsers.hermes import HERMES
from endpoints.generation.parsers.llama3 import LLAMA3
from endpoints.generation.parsers.mistral import MISTRAL
from endpoints.generation.parsers.mistral_old import MISTRAL_OLD
from endpoints.generation.parsers.output_parser import CallParser
from endpoints.generation.parsers.qwen3_coder import QWEN3_CODER
from endpoints.generation.parsers.tool_format import Call, Dialect, Signature
from loaders.tokenization.chat_template import SAMPLE_ARGUMENTS, SAMPLE_NAME
from loaders.tokenization.model_text import ModelText

DIALECTS: Mapping[str, Dialect] = {
    "hermes": HERMES,
    "llama3": LLAMA3,
    "mistral": MISTRAL,
    "mistral_old": MISTRAL_OLD,
    "qwen3_coder": QWEN3_CODER,
}


class ToolFormat(NamedTuple):
    dialect: Dialect
    is_native: bool  # the chat template renders tools, calls and results. If not, they become plain turns


def choose_format(text: ModelText, wanted: str | None) -> ToolFormat:
    """Unless one is wanted, the dialect is the one that can read a call as the template writes it."""
    if wanted is None:
        for dialect in DIALECTS.values():
            if _reads_sample(dialect, text.sample_call):
                return ToolFormat(dialect, is_native=True)
    elif wanted in DIALECTS:
        return ToolFormat(DIALECTS[wanted], is_native=bool(text.sample_call))
    return ToolFormat(HERMES, is_native=False)


def _reads_sample(dialect: Dialect, sample: str) -> bool:
    calls: list[Call] = []
    CallParser(dialect, {SAMPLE_NAME: Signature({})}, calls).add(sample, is_last=True)
    return [msgspec.json.decode(call.arguments) for call in calls] == [SAMPLE_ARGUMENTS]
