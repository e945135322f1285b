"""Reading one streamed completion: when its tokens came, and whether all of them did."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec

from daemon.cli.bench.workloads import BenchError, Timing, Workload
from daemon.cli.console.client import Client, ModelList, quote_reply
from loaders.errors import GpuloomError

_MAX_LINE_BYTES = 1 << 20

T = TypeVar("T")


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


class _Completion(NamedTuple):
    """A request that was encoded before the timing began."""

    body: bytes
    prompt_tokens: int
    output_tokens: int

    @classmethod
    def of(cls, model: str, workload: Workload, prompt: list[int]) -> "_Completion":
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": workload.output_tokens,
            **workload.sampling,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if workload.json_schema:
            schema = {"name": workload.name, "schema": workload.json_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        else:
            body["ignore_eos"] = True
        return cls(msgspec.json.encode(body), len(prompt), workload.output_tokens)


class BenchClient(Client):
    async def first_model(self) -> str:
        try:
            return msgspec.json.decode(await self.get("/models"), type=ModelList).data[0].id
        except (msgspec.DecodeError, UnicodeDecodeError, IndexError) as error:
            raise BenchError(f"{self.base_url}/models lists no model; name one with --model") from error

    async def run(self, model: str, workload: Workload) -> list[Timing]:
        """Returns the timings by request and then by turn. The first failure cancels the other requests."""
        conversations = [
            [_Completion.of(model, workload, prompt) for prompt in turns]
            for turns in workload.fresh_prompts()
        ]
        if workload.measure == "speed_up":
            return await self._complete_in_turn(chain(*conversations))
        if workload.late_prompt_tokens:
            late = Workload("late", 1, workload.late_prompt_tokens, 1, "first_token")
            [[prompt]] = late.fresh_prompts()
            return await self._run_with_late_prompt(
                [*chain(*conversations)], _Completion.of(model, late, prompt)
            )
        return [*chain(*await _run_concurrently(map(self._complete_in_turn, conversations)))]

    async def _complete_in_turn(self, completions: Iterable[_Completion]) -> list[Timing]:
        return [await self._complete(completion) for completion in completions]

    async def _run_with_late_prompt(self, completions: list[_Completion], late: _Completion) -> list[Timing]:
        decoding = [asyncio.Event() for _ in completions]

        async def stream(completion: _Completion, is_decoding: asyncio.Event) -> Timing:
            arrivals_s: list[float] = []

            def record(arrived_s: float) -> None:
                arrivals_s.append(arrived_s)
                # Wait for a second token, so that no measured gap includes these streams' own prefill.
                if len(arrivals_s) > 1:
                    is_decoding.set()

            timing = await self._complete(completion, record)
            is_decoding.set()  # An answer that arrived in one piece never had a second arrival.
            return replace(timing, arrivals_s=arrivals_s)

        async def send_late() -> Timing:
            for is_decoding in decoding:
                await is_decoding.wait()
            return await self._complete(late)

        return await _run_concurrently([*map(stream, completions, decoding), send_late()])

    async def _complete(
        self, completion: _Completion, on_arrival: Callable[[float], None] | None = None
    ) -> Timing:
        reader = StreamReader(time.perf_counter(), on_arrival)
        async with self.request("/completions", completion.body) as response:
            if response.content_type != "text/event-stream":
                raise BenchError(f"the server answered with {response.content_type!r}, not with a stream")
            async for piece in response.content.iter_any():
                reader.feed(piece, time.perf_counter())
        return reader.finish(completion.prompt_tokens, completion.output_tokens)

    def _explain(self, url: str, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"{url} did not finish a request in {self._session.timeout.total:g} s; raise --timeout"
        if isinstance(error, aiohttp.ClientConnectorError):
            return f"cannot connect to {url}: {error.os_error}. Is the server running?"
        return f"the request to {url} broke off: {str(error)[:400]!r}"


async def _run_concurrently(requests: Iterable[Coroutine[None, None, T]]) -> list[T]:
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(request) for request in requests]
    except* GpuloomError as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
