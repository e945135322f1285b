"""Messages over a socket pair: msgpack, each preceded by its length."""

import asyncio
import queue
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import msgspec

Message = TypeVar("Message")

_LENGTH = struct.Struct("<Q")


def frame(message: msgspec.Struct) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(payload)) + payload


class FrameDecoder(Generic[Message]):
    def __init__(self, message_type: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """Returns the messages that `data` completes."""
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            stop = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < stop:
                break
            messages.append(self._decoder.decode(self._buffer[_LENGTH.size : stop]))
            del self._buffer[:stop]
        return messages


def read_messages(connection: socket.socket, message_type: Any) -> Iterator[Any]:
    """Blocks for each message, as long as the socket's timeout allows, until the other end closes."""
    decoder: FrameDecoder[Any] = FrameDecoder(message_type)
    while data := connection.recv(2**20):
        yield from decoder.feed(data)


class ThreadChannel(Generic[Message]):
    """The end in a process that computes. A thread always reads, so the sender never waits for it."""

    def __init__(self, connection: socket.socket, message_type: Any, on_close: Callable[[], object]) -> None:
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._connection = connection
        self._sending = threading.Lock()
        threading.Thread(target=self._read, args=(message_type, on_close), daemon=True).start()

    def send(self, message: msgspec.Struct) -> None:
        data = frame(message)
        with self._sending:
            self._connection.sendall(data)

    def _read(self, message_type: Any, on_close: Callable[[], object]) -> None:
        try:
            for message in read_messages(self._connection, message_type):
                self.inbox.put(message)
        finally:
            on_close()


class LoopChannel(asyncio.Protocol, Generic[Message]):
    """The end in a process that runs an event loop."""

    def __init__(self, message_type: Any, on_message: Callable[[Message], None]) -> None:
        self._decoder: FrameDecoder[Message] = FrameDecoder(message_type)
        self._on_message = on_message

    def data_received(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            self._on_message(message)
