"""Muse Glimmer. A reply is a series of messages, and each one's recipient says what it is:

     to=self<|message|>reasoning<|eom|>
    <|start|>assistant to=f<|message|><atem:function_calls>...</atem:function_calls><|eot|>

An answer goes to `user`. A call names its tool again, so it is read like any call within the text.
"""

from endpoints.generation.parsers.channels import MESSAGE, ROLE, START, TO, ChannelParser, Channels, Header
from endpoints.generation.parsers.lark import Lark, either, literal
from endpoints.generation.parsers.output_parser import OutputParser, ParserConfig
from endpoints.generation.parsers.tagged_formats import MUSE_GLIMMER
from endpoints.generation.parsers.tool_format import Schemas
from loaders.tokenization.model_text import CHANNEL_END_TOKENS

_CHANNELS = {"self": "analysis", "user": "final", "": "final"}


class _GlimmerChannels(Channels):
    ends = CHANNEL_END_TOKENS["muse_glimmer"]
    reasoning_header = f" {TO}self{MESSAGE}"
    answer_header = f" {TO}user{MESSAGE}"
    preamble_header = f" {TO}tool{MESSAGE}"  # Only the parser sees it, and any other recipient would do.
    markup = (f"{START}{ROLE} {TO}self", f"{START}{ROLE} {TO}user", MESSAGE, *ends)
    tool_format = MUSE_GLIMMER

    def create_parser(self, config: ParserConfig) -> OutputParser:
        return ChannelParser(config, self)

    def call_rule(self, lark: Lark, schemas: Schemas, parallel: bool) -> str:
        opening = f"{lark.marker(MESSAGE)} {lark.marker(MUSE_GLIMMER.openers[0])}"
        options = (
            f"{literal(f' {TO}{name}')} {opening} {MUSE_GLIMMER.rule(lark, {name: schema}, False)}"
            for name, schema in schemas.items()
        )
        call = lark.rule(either(options))
        return f"{call} ({self._next_message(lark)} {call})*" if parallel else call

    def _answer_header_rule(self, lark: Lark) -> str:
        return f"{literal(f' {TO}user')}? {lark.marker(MESSAGE)}"

    def _free_text(self, lark: Lark) -> str:
        """A call in the answer would be parsed too, but not enforced."""
        return f"{lark.text_without(MUSE_GLIMMER.openers[0])}?"

    def _header(self, channel: str, recipient: str) -> Header:
        return Header(_CHANNELS.get(recipient, "commentary"))


CHANNELS = _GlimmerChannels()
