"""`gpuloom chat`: a conversation with a served model."""

import asyncio
import base64
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import aclosing, suppress
from pathlib import Path

import msgspec

from daemon.cli.console.address import ServerAddress
from daemon.cli.console.client import ModelList, ServerError, fetch, stream
from daemon.cli.console.terminal import show
from loaders.errors import GpuloomError

_IDLE_TIMEOUT_S = 600  # The first request may have to wait for its model to load.


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta
    finish_reason: str | None = None


class _Failure(msgspec.Struct):
    message: str


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    error: _Failure | None = None


def first_model(server: ServerAddress) -> str:
    if not (models := fetch(server, "/models", ModelList, _IDLE_TIMEOUT_S).data):
        raise ServerError(f"{server.base_url} serves no model. Load one, or set model.model_name.")
    return models[0].id


class Conversation:
    def __init__(self, server: ServerAddress, model: str, system: str | None, max_tokens: int | None) -> None:
        self._server = server
        self._fields: dict[str, object] = {"model": _replace_surrogates(model), "stream": True}
        if max_tokens:
            self._fields["max_tokens"] = max_tokens
        self._messages: list[object] = (
            [{"role": "system", "content": _replace_surrogates(system)}] if system else []
        )
        self._images: list[object] = []

    def attach(self, path: Path) -> None:
        """The image goes with the next question. The server tells its format, and whether it is sound."""
        try:
            url = f"data:;base64,{base64.b64encode(path.read_bytes()).decode()}"
        except OSError as error:
            raise GpuloomError(f"{path} cannot be read: {error.strerror}.") from None
        self._images.append({"type": "image_url", "image_url": {"url": url}})

    def ask(self, question: str) -> None:
        """Prints the answer as it streams. The history keeps an interrupted answer, but not a failed one."""
        text, images, self._images = _replace_surrogates(question), self._images, []
        content = [*images, {"type": "text", "text": text}] if images else text
        messages = [*self._messages, {"role": "user", "content": content}]
        pieces: list[str] = []
        try:
            # On Ctrl-C, `run` cancels the request and then raises KeyboardInterrupt.
            finish_reason = asyncio.run(self._print_answer(self._fields | {"messages": messages}, pieces))
            note = "the answer reached the limit of tokens" if finish_reason == "length" else None
        except KeyboardInterrupt:
            note = "stopped"
        finally:
            if pieces:
                show("", sys.stdout)
        if note:
            show(f"note: {note}", sys.stderr)
        if answer := "".join(pieces):
            self._messages = [*messages, {"role": "assistant", "content": answer}]

    async def _print_answer(self, body: object, pieces: list[str]) -> str | None:
        """Appends the answer's text to `pieces` as it arrives, and returns the finish reason."""
        finish_reason, is_reasoning = None, False
        async with aclosing(
            stream(self._server, "/chat/completions", body, _Chunk, _IDLE_TIMEOUT_S)
        ) as chunks:
            async for chunk in chunks:
                if chunk.error:
                    raise ServerError(chunk.error.message)
                for choice in chunk.choices:
                    if choice.delta.reasoning_content:
                        is_reasoning = True
                        show(choice.delta.reasoning_content, sys.stderr, end="")
                    if is_reasoning and choice.delta.content:
                        is_reasoning = False
                        show("", sys.stderr)  # A terminal shows both streams, so end the reasoning's line.
                    pieces.append(choice.delta.content or "")
                    show(pieces[-1], sys.stdout, end="")
                    finish_reason = choice.finish_reason or finish_reason
        return finish_reason


def typed_image(line: str) -> Path | None:
    """Reads `/image FILE`. A terminal quotes or escapes the name of a file that is dropped on it."""
    command, _, name = line.strip().partition(" ")
    if command != "/image":
        return None
    with suppress(ValueError):
        [name] = shlex.split(name)
    return Path(os.path.expanduser(name))  # noqa: PTH111 - Path's own raises for an unknown user


def piped_questions() -> Iterator[str]:
    return (line.decode("utf-8-sig", "replace").rstrip("\r\n") for line in sys.stdin.buffer)


def typed_questions() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  # Importing it gives input() line editing and history.
    while True:
        try:
            yield input("> ")
        except UnicodeDecodeError:
            show("error: that line is not text in this terminal's encoding", sys.stderr)
        except (EOFError, KeyboardInterrupt):
            show("", sys.stdout)
            return


def _replace_surrogates(text: str) -> str:
    """Python keeps bytes that are not UTF-8 as lone surrogates, which JSON cannot carry."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
