"""The requests that a benchmark makes."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace

import aiohttp
import msgspec

from daemon.bench.errors import BenchError
from daemon.bench.stream import LONGEST_LINE_BYTES, StreamReader, quote_reply
from daemon.bench.workloads import Timing, Workload
from daemon.target import Target

# Inside every vocabulary, so the server's tokenizer need not be known. An id's value costs no time.
PROMPT_IDS = range(300, 1000)
SAMPLING = {"temperature": 0.8, "top_p": 0.9}


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


class BenchClient:
    def __init__(self, session: aiohttp.ClientSession, base_url: str) -> None:
        self._session = session
        self._base_url = base_url
        # Never seeded: a second invocation would find its prompts in the server's prefix cache.
        self._random = random.Random()

    async def first_model(self) -> str:
        reply = bytearray()
        async with self._request("GET", "/models") as response:
            async for piece in response.content.iter_any():
                reply += piece
                if len(reply) > LONGEST_LINE_BYTES:
                    break
        try:
            return msgspec.json.decode(reply, type=_ModelList).data[0].id
        except (msgspec.DecodeError, UnicodeDecodeError, IndexError) as error:
            raise BenchError(f"{self._base_url}/models lists no model; name one with --model") from error

    async def run(self, model: str, workload: Workload) -> list[Timing]:
        """The timings are in the order of sending. The first failure ends the other requests."""
        prefix = self._fresh_ids(workload.prefix_tokens)
        bodies = [self._body(model, workload, prefix) for _ in range(workload.requests)]
        if prefix:
            return [await self._complete(body, workload) for body in bodies]
        if workload.late_prompt_tokens:
            return await self._run_with_late_prompt(model, workload, bodies)
        return await _together(self._complete(body, workload) for body in bodies)

    async def _run_with_late_prompt(
        self, model: str, workload: Workload, bodies: list[bytes]
    ) -> list[Timing]:
        late = replace(workload, prompt_tokens=workload.late_prompt_tokens, output_tokens=1)
        late_body = self._body(model, late, prefix=[])
        decoding = [asyncio.Event() for _ in bodies]

        async def stream(body: bytes, is_decoding: asyncio.Event) -> Timing:
            arrivals_s: list[float] = []

            def note(arrived_s: float) -> None:
                arrivals_s.append(arrived_s)
                # From the second on, so that no measured gap holds the streams' own prefill.
                if len(arrivals_s) > 1:
                    is_decoding.set()

            timing = await self._complete(body, workload, note)
            is_decoding.set()  # an answer that came in one piece must not be waited for
            return replace(timing, arrivals_s=arrivals_s)

        async def send_late() -> Timing:
            for is_decoding in decoding:
                await is_decoding.wait()
            return await self._complete(late_body, late)

        return await _together([*map(stream, bodies, decoding), send_late()])

    def _fresh_ids(self, count: int) -> list[int]:
        return self._random.choices(PROMPT_IDS, k=count)

    def _body(self, model: str, workload: Workload, prefix: list[int]) -> bytes:
        return msgspec.json.encode(
            {
                "model": model,
                "prompt": prefix + self._fresh_ids(workload.prompt_tokens - len(prefix)),
                "max_tokens": workload.output_tokens,
                **(SAMPLING if workload.sampled else {"temperature": 0}),
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        )

    async def _complete(
        self, body: bytes, workload: Workload, on_arrival: Callable[[float], None] | None = None
    ) -> Timing:
        reader = StreamReader(time.perf_counter(), on_arrival)
        async with self._request("POST", "/completions", body) as response:
            if response.content_type != "text/event-stream":
                raise BenchError(f"the server answered with {response.content_type!r}, not with a stream")
            async for piece in response.content.iter_any():
                reader.feed(piece, time.perf_counter())
        return reader.finish(workload.prompt_tokens, workload.output_tokens)

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._base_url + path
        try:
            async with self._session.request(method, url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    remedy = "; give a key with --api-key" if response.status in (401, 403) else ""
                    reply = quote_reply(await response.content.read(LONGEST_LINE_BYTES))
                    raise BenchError(f"{url} answered {response.status}: {reply}{remedy}")
                yield response
        except TimeoutError as error:
            limit_s = self._session.timeout.total
            raise BenchError(f"{url} did not finish a request in {limit_s:g} s; raise --timeout") from error
        except aiohttp.ClientConnectorError as error:
            raise BenchError(f"cannot connect to {url}: {error.os_error}. Is the server running?") from error
        except aiohttp.ClientError as error:
            raise BenchError(f"the request to {url} broke off: {str(error)[:400]!r}") from error


async def _together(requests: Iterable[Coroutine[None, None, Timing]]) -> list[Timing]:
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(request) for request in requests]
    except* BenchError as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


@asynccontextmanager
async def connect(target: Target, timeout_s: float) -> AsyncIterator[BenchClient]:
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if target.api_key:
        headers["Authorization"] = f"Bearer {target.api_key}"
    # aiohttp's default of 100 connections would queue requests here. A kept connection could be closed by
    # the server just as it is used again, and fail a run.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=timeout_s)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as session:
        yield BenchClient(session, target.base_url)
