"""Collects what a parser finds, as events in the order that the model wrote them."""

import secrets
import string

from endpoints.generation.events import (
    BlockEnd,
    BlockStart,
    Event,
    ReasoningDelta,
    TextDelta,
    ToolArgumentsDelta,
)
from endpoints.generation.parsers.tool_format import NotACallError, Signature, Signatures

_ID_CHARACTERS = string.ascii_letters + string.digits


class ReplyWriter:
    """A call is held back until it is complete, unless the reply is streamed.

    A streamed call cannot be taken back, so if it then fails, the reply ends there. Its closing brace is
    written last, so that the arguments of a failed call are never valid JSON. Calls within reasoning are
    always held back, because a model often sketches one there.
    """

    def __init__(
        self, signatures: Signatures, *, streams: bool, allows_parallel_calls: bool, short_ids: bool
    ) -> None:
        self._signatures = signatures
        self.events: list[Event] = []  # The caller may clear this list.
        self.is_reasoning = False  # The parser keeps this up to date.
        self.is_closed = False  # A call has ended the reply, so anything after it is dropped.
        self._streams = streams
        self._allows_parallel_calls = allows_parallel_calls
        self._short_ids = short_ids
        self._name = ""
        self._arguments: list[str] = []
        self._is_call_open = False

    def write_text(self, text: str) -> None:
        if text and not self.is_closed:
            self.events.append(TextDelta(text))

    def write_reasoning(self, text: str) -> None:
        if text and self._is_call_open:
            self.abandon_call()
        if text and not self.is_closed:
            self.events.append(ReasoningDelta(text))

    def name_call(self, name: str) -> Signature | None:
        """Many models know their tools as `functions.NAME`."""
        known = name if name in self._signatures else name.removeprefix("functions.")
        self._name = known if known in self._signatures else ""
        return self._signatures.get(known)

    def write_arguments(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            if self._streams and self._name and not self.is_reasoning:
                self._send_arguments()

    def end_call(self) -> None:
        if not self._name:
            raise NotACallError
        self._arguments.append("}" if self._arguments or self._is_call_open else "{}")
        self._send_arguments()
        self._end_block(is_complete=True)

    def abandon_call(self) -> None:
        self._end_block(is_complete=False)

    def _send_arguments(self) -> None:
        if not self.is_closed:
            if not self._is_call_open:
                self.events.append(BlockStart("tool_call", self._name, self._new_id()))
                self._is_call_open = True
            self.events.append(ToolArgumentsDelta("".join(self._arguments)))
        self._arguments.clear()

    def _end_block(self, *, is_complete: bool) -> None:
        if self._is_call_open:
            self.events.append(BlockEnd(is_complete))
            self.is_closed = not (is_complete and self._allows_parallel_calls)
        self._name, self._is_call_open = "", False
        self._arguments.clear()

    def _new_id(self) -> str:
        if self._short_ids:
            return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(9))
        return f"call_{secrets.token_hex(12)}"
