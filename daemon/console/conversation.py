"""A chat with a served model."""

import sys
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from daemon.console.client import ServerError, fetch, stream
from daemon.console.text import show
from daemon.target import Target

_SILENCE_S = 600  # a first request may wait for its model to load


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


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


def first_model(target: Target) -> str:
    if not (models := fetch(target, "/models", _Models, _SILENCE_S).data):
        raise ServerError(f"{target.base_url} serves no model. Load one, or set model.model_name.")
    return models[0].id


class Conversation:
    def __init__(self, target: Target, model: str, system: str | None, max_tokens: int | None) -> None:
        self._target = target
        self._fields = {"model": _valid(model), "stream": True} | (
            {"max_tokens": max_tokens} if max_tokens else {}
        )
        self._messages = [{"role": "system", "content": _valid(system)}] if system else []

    def ask(self, question: str) -> None:
        """Prints the answer as it comes. What Ctrl-C cut short is remembered; a turn that failed is not."""
        messages = [*self._messages, {"role": "user", "content": _valid(question)}]
        body = self._fields | {"messages": messages}
        pieces: list[str] = []
        note, is_reasoning = None, False
        try:
            for chunk in stream(self._target, "/chat/completions", body, _Chunk, _SILENCE_S):
                if chunk.error:
                    raise ServerError(chunk.error.message)
                for choice in chunk.choices:
                    if choice.delta.reasoning_content:
                        is_reasoning = True
                        show(choice.delta.reasoning_content, sys.stderr, end="")
                    if is_reasoning and choice.delta.content:
                        is_reasoning = False
                        show("", sys.stderr)  # a terminal shows both streams
                    pieces.append(choice.delta.content or "")
                    show(pieces[-1], sys.stdout, end="")
                    if choice.finish_reason == "length":
                        note = "the answer reached the limit of tokens"
        except KeyboardInterrupt:
            note = "stopped"
        finally:
            if pieces:
                show("", sys.stdout)
        if note:
            show(f"note: {note}", sys.stderr)
        if answer := "".join(pieces):
            self._messages = [*messages, {"role": "assistant", "content": answer}]


def piped_questions() -> Iterator[str]:
    return (line.decode("utf-8-sig", "replace").rstrip("\r\n") for line in sys.stdin.buffer)


def typed_questions() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  # gives input() line editing and history
    while True:
        try:
            yield input("> ")
        except UnicodeDecodeError:
            show("error: that line is not text in this terminal's encoding", sys.stderr)
        except (EOFError, KeyboardInterrupt):
            show("", sys.stdout)
            return


def _valid(text: str) -> str:
    """Python keeps bytes that are not UTF-8 as lone surrogates, which JSON cannot carry."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
