"""A choice whose text may hold reasoning or tool calls. Other choices pay nothing for these."""

import secrets
import string
from collections.abc import Sequence

from backends.requests import Output, Request
from endpoints.openai.choice import Choice, Delta, NumberedCall, Parts
from endpoints.openai.prompts import Prompt
from endpoints.openai.reply_parser import ReplyParser, ReplyShape
from loaders.text.tokenizer import Tokenizer

_ID_CHARACTERS = string.ascii_letters + string.digits


class ParsedChoice(Choice):
    def __init__(
        self,
        index: int,
        prompt: Prompt,
        request: Request,
        tokenizer: Tokenizer,
        *,
        stops: Sequence[str],
        hidden_ids: frozenset[int],
        shape: ReplyShape,
    ) -> None:
        super().__init__(index, prompt, request, tokenizer, stops=stops, hidden_ids=hidden_ids, echo=None)
        self._shape = shape
        self._parser = ReplyParser(shape)
        self._taken_calls = 0

    def add(self, output: Output) -> None:
        super().add(output)
        self._parser.add(self._texts[-1], is_last=self.finish_reason is not None)
        if self._parser.calls and not self._shape.allows_several and self.finish_reason != "stop":
            self.finish_reason, self._eos_reason = "stop", "tool_call"

    def take(self) -> Delta:
        delta, parser = super().take(), self._parser
        calls = [
            NumberedCall(index, self._new_id(), *call)
            for index, call in enumerate(parser.calls[self._taken_calls :], self._taken_calls)
        ]
        self._taken_calls += len(calls)
        delta.text = "".join(parser.content)
        delta.parts = Parts("".join(parser.reasoning), calls, bool(parser.calls), self._shape.is_legacy)
        parser.content.clear()
        parser.reasoning.clear()
        return delta

    def _new_id(self) -> str:
        if self._shape.dialect and self._shape.dialect.short_ids:
            return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(9))
        return f"call_{secrets.token_hex(12)}"
