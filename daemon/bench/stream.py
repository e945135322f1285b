"""Reading one streamed completion: when its tokens came, and whether all of them did."""

from collections.abc import Callable

import msgspec

from daemon.bench.errors import BenchError
from daemon.bench.workloads import Timing
from daemon.console.client import quote_reply

_MAX_LINE_BYTES = 1 << 20


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None


class StreamReader:
    """Times one streamed completion. An event may hold several tokens, so the count comes from `usage`."""

    def __init__(self, sent_s: float, on_arrival: Callable[[float], None] | None = None) -> None:
        self._sent_s = sent_s
        self._on_arrival = on_arrival
        self._decoder = msgspec.json.Decoder(_Event)
        self._partial_line = b""
        self._first_token_s: float | None = None
        self._last_token_s = sent_s
        self._characters = 0
        self._first_arrival_characters = 0
        self._finish_reason: str | None = None
        self._usage: _Usage | None = None

    def feed(self, piece: bytes, arrived_s: float) -> None:
        *lines, self._partial_line = (self._partial_line + piece).split(b"\n")
        if len(self._partial_line) > _MAX_LINE_BYTES:
            raise BenchError(f"the server sent a line of more than {_MAX_LINE_BYTES} bytes")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                self._take_event(data, arrived_s)

    def _take_event(self, data: bytes, arrived_s: float) -> None:
        try:
            event = self._decoder.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BenchError(f"an event is not a completion ({error}): {quote_reply(data)}") from error
        if event.error is not None:
            raise BenchError(f"the server failed in mid-stream: {quote_reply(data)}")
        self._usage = event.usage or self._usage
        for choice in event.choices or ():
            # Some servers open with an empty event, before any token exists.
            if not choice.text and not choice.finish_reason:
                continue
            if self._first_token_s is None:
                self._first_token_s = arrived_s
            if self._on_arrival and arrived_s != self._last_token_s:
                self._on_arrival(arrived_s)
            self._last_token_s = arrived_s
            self._characters += len(choice.text or "")
            if arrived_s == self._first_token_s:
                self._first_arrival_characters = self._characters
            self._finish_reason = choice.finish_reason or self._finish_reason

    def finish(self, prompt_tokens: int, output_tokens: int) -> Timing:
        if self._first_token_s is None or self._finish_reason is None:
            raise BenchError("the stream ended before the completion did")
        if self._usage is None:
            raise BenchError("the server sent no usage; it must honour stream_options.include_usage")
        # More is allowed: some servers put a BOS token before a prompt of ids.
        if self._usage.prompt_tokens < prompt_tokens:
            raise BenchError(f"the server read {self._usage.prompt_tokens} of {prompt_tokens} prompt tokens")
        if self._usage.completion_tokens != output_tokens:
            raise BenchError(
                f"the server generated {self._usage.completion_tokens} tokens instead of {output_tokens} "
                f"(finish_reason {self._finish_reason[:40]!r}); it must honour ignore_eos "
                f"and have a context of {prompt_tokens + output_tokens} tokens"
            )
        return Timing(
            sent_s=self._sent_s,
            first_token_s=self._first_token_s,
            last_token_s=self._last_token_s,
            output_tokens=output_tokens,
            first_arrival_fraction=self._first_arrival_characters / self._characters
            if self._characters
            else 1,
        )
