"""The events of a reply, which are the same for every protocol.

A reply is a series of blocks, in the order that the model wrote them, and then `Finished`. A block is a
`BlockStart`, deltas of its kind, and a `BlockEnd`. Blocks never overlap, and none is empty.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, cast

from msgspec import Struct

BlockKind = Literal["text", "reasoning", "tool_call"]


class BlockStart(Struct):
    kind: BlockKind
    name: str = ""  # Only a tool call has a name and an id.
    call_id: str = ""


class TextDelta(Struct):
    text: str


class ReasoningDelta(Struct):
    text: str


class ToolArgumentsDelta(Struct):
    text: str  # The deltas of a complete call join to a JSON object. Those of any other never do.


class BlockEnd(Struct):
    is_complete: bool = True  # False for a streamed call that was cut off or broken. It ends the reply.


class Usage(Struct):
    prompt_tokens: int
    cached_tokens: int  # These are part of the prompt tokens.
    completion_tokens: int
    reasoning_tokens: int  # These are part of the completion tokens.


class Finished(Struct):
    reason: Literal["stop", "length", "tool_calls"]
    usage: Usage
    stop_string: str | None = None


Event = BlockStart | TextDelta | ReasoningDelta | ToolArgumentsDelta | BlockEnd | Finished


class Block(Struct):
    """A block of a whole reply."""

    kind: BlockKind
    text: str  # For a tool call, the text of its arguments.
    name: str = ""
    call_id: str = ""


class BlockMarker:
    """Parsers mark only where calls start and end. This marks the blocks of text and reasoning too."""

    def __init__(self) -> None:
        self._open: BlockKind | None = None

    def mark(self, events: Iterable[Event]) -> list[Event]:
        marked: list[Event] = []
        for event in events:
            kind: BlockKind | None = None
            if isinstance(event, TextDelta | ReasoningDelta):
                kind = "text" if isinstance(event, TextDelta) else "reasoning"
            if kind != self._open:
                if self._open:
                    marked.append(BlockEnd())
                if kind:
                    marked.append(BlockStart(kind))
                self._open = kind
            marked.append(event)
        return marked


def join_deltas(events: Iterable[Event]) -> list[Event]:
    """Makes one delta of each run of a kind."""
    joined: list[Event] = []
    for kind, run in groupby(events, type):
        if kind in (TextDelta, ReasoningDelta, ToolArgumentsDelta):
            joined.append(kind("".join([delta.text for delta in cast(Iterable[TextDelta], run)])))
        else:
            joined += run
    return joined


def collect_blocks(events: Iterable[Event]) -> list[Block]:
    started: list[tuple[BlockStart, list[str]]] = []
    for event in events:
        if isinstance(event, BlockStart):
            started.append((event, []))
        elif isinstance(event, TextDelta | ReasoningDelta | ToolArgumentsDelta):
            started[-1][1].append(event.text)
    return [Block(start.kind, "".join(texts), start.name, start.call_id) for start, texts in started]
