"""The known tool-call formats, and the detection of the one that a model uses."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from endpoints.generation.events import BlockMarker, collect_blocks
from endpoints.generation.parsers import cohere, gemma4, harmony
from endpoints.generation.parsers.deepseek import DEEPSEEK_V3, DEEPSEEK_V3_1
from endpoints.generation.parsers.glm4 import GLM4_0414
from endpoints.generation.parsers.hermes import HERMES
from endpoints.generation.parsers.llama3 import LLAMA3
from endpoints.generation.parsers.mistral import MISTRAL
from endpoints.generation.parsers.mistral_old import MISTRAL_OLD
from endpoints.generation.parsers.output_parser import OutputParser, ParserConfig, TaggedContentParser
from endpoints.generation.parsers.reply_formats import REPLY_FORMATS
from endpoints.generation.parsers.tagged_formats import GLM4_5, MINIMAX_M2, MUSE_GLIMMER, QWEN3_CODER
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
    "gemma4": gemma4.GEMMA4,
    "glm4_5": GLM4_5,
    "glm4_0414": GLM4_0414,
    "minimax_m2": MINIMAX_M2,
    "muse_glimmer": MUSE_GLIMMER,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v3_1": DEEPSEEK_V3_1,
    "cohere2": cohere.COHERE2,
}


class DetectedFormat(NamedTuple):
    """What the chat template leaves out is written into ordinary messages."""

    tool_format: ToolFormat
    lists_tools: bool = False  # The template tells the model of its tools.
    writes_calls: bool = False  # It renders earlier calls and their results.


def detect_tool_format(text: ModelText, wanted: str | None) -> DetectedFormat:
    """Unless `wanted` names one, picks the format that can parse a call as the template renders it."""
    known = {"harmony": harmony.HARMONY, **TOOL_FORMATS} if text.output_format == "harmony" else TOOL_FORMATS
    instructions, call, uses_metadata = text.tool_sample
    if wanted is not None and wanted not in known:
        return DetectedFormat(HERMES)
    if wanted and instructions and call:
        return DetectedFormat(known[wanted], lists_tools=True, writes_calls=True)
    for tool_format in [known[wanted]] if wanted else known.values():
        # With no markers to go by, GLM-4's parser reads the calls of some other templates too.
        if _reads_sample(tool_format, call) and uses_metadata == tool_format.opener_starts_turn:
            return DetectedFormat(tool_format, lists_tools=bool(instructions), writes_calls=True)
    tool_format = known[wanted] if wanted else HERMES
    return DetectedFormat(tool_format, lists_tools=not call and tool_format.openers[0] in instructions)


def create_parser(config: ParserConfig) -> OutputParser:
    reply_format = REPLY_FORMATS[config.output_format]
    if reply_format.channels:
        return reply_format.channels.create_parser(config)
    if reply_format.answer_tags:
        return TaggedContentParser(config, dict.fromkeys(reply_format.answer_tags, False))
    if reply_format.reopens_reasoning and config.reasoning and not config.is_constrained:
        return TaggedContentParser(config, {config.reasoning.start: True, config.reasoning.end: False})
    return OutputParser(config)


def _reads_sample(tool_format: ToolFormat, sample: str) -> bool:
    parser = OutputParser(ParserConfig(tool_format=tool_format, signatures={SAMPLE_NAME: Signature({})}))
    parser.add(sample, is_last=True)
    blocks = collect_blocks(BlockMarker().mark(parser.reply.events))
    calls = [msgspec.json.decode(block.text) for block in blocks if block.kind == "tool_call"]
    return calls == [SAMPLE_ARGUMENTS]
