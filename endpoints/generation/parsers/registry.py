"""The known tool-call formats, and the detection of the one that a model uses."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from endpoints.generation.events import BlockMarker, collect_blocks
from endpoints.generation.parsers.gemma4 import GEMMA4
from endpoints.generation.parsers.harmony import HARMONY, HarmonyParser
from endpoints.generation.parsers.hermes import HERMES
from endpoints.generation.parsers.llama3 import LLAMA3
from endpoints.generation.parsers.mistral import MISTRAL
from endpoints.generation.parsers.mistral_old import MISTRAL_OLD
from endpoints.generation.parsers.output_parser import InterleavedParser, OutputParser, ParserConfig
from endpoints.generation.parsers.qwen3_coder import QWEN3_CODER
from endpoints.generation.parsers.tool_format import Signature, ToolFormat
from loaders.tokenization.chat_template import SAMPLE_ARGUMENTS, SAMPLE_NAME
from loaders.tokenization.model_text import ModelText

# The calls of these formats stand within the text. Harmony's are messages, which its own parser finds.
TOOL_FORMATS: Mapping[str, ToolFormat] = {
    "hermes": HERMES,
    "llama3": LLAMA3,
    "mistral": MISTRAL,
    "mistral_old": MISTRAL_OLD,
    "qwen3_coder": QWEN3_CODER,
    "gemma4": GEMMA4,
}


class DetectedFormat(NamedTuple):
    tool_format: ToolFormat
    is_native: bool  # The chat template renders tools. If not, they are written as ordinary messages.


def detect_tool_format(text: ModelText, wanted: str | None) -> DetectedFormat:
    """Unless `wanted` names one, picks the format that can parse a call as the template renders it."""
    known = {"harmony": HARMONY, **TOOL_FORMATS} if text.output_format == "harmony" else TOOL_FORMATS
    if wanted is None:
        for tool_format in known.values():
            if _reads_sample(tool_format, text.sample_tool_call):
                return DetectedFormat(tool_format, is_native=True)
    elif wanted in known:
        return DetectedFormat(known[wanted], is_native=bool(text.sample_tool_call))
    return DetectedFormat(HERMES, is_native=False)


def create_parser(config: ParserConfig) -> OutputParser:
    if config.output_format == "harmony":
        return HarmonyParser(config)
    if config.output_format == "gemma4" and config.reasoning and not config.is_constrained:
        return InterleavedParser(config, config.reasoning)
    return OutputParser(config)


def _reads_sample(tool_format: ToolFormat, sample: str) -> bool:
    parser = OutputParser(ParserConfig(tool_format=tool_format, signatures={SAMPLE_NAME: Signature({})}))
    parser.add(sample, is_last=True)
    blocks = collect_blocks(BlockMarker().mark(parser.reply.events))
    calls = [msgspec.json.decode(block.text) for block in blocks if block.kind == "tool_call"]
    return calls == [SAMPLE_ARGUMENTS]
