"""Keeps responses and their conversations in memory, within a limit and apart for each key.

A key's conversations form a prefix tree of entries, and a response points to the node at which it ends. So an
entry is kept once, whether the next turn names `previous_response_id` or sends the whole history again.
"""

import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from endpoints.generation.images.content import Content

# What Python needs for a node or a response, with its place in a dict, besides the text that it holds.
_OVERHEAD_BYTES = 512


class Entry(Struct, frozen=True):
    """An item, reduced to what the prompt needs. The kind of a message is its role."""

    kind: Literal["system", "developer", "user", "assistant", "reasoning", "call", "result"]
    content: Content  # For a call, its arguments as JSON.
    name: str = ""
    call_id: str = ""

    @property
    def strings(self) -> list[str]:
        parts = [self.content] if isinstance(self.content, str) else self.content
        return [*(part if isinstance(part, str) else part.url for part in parts), self.name, self.call_id]

    @property
    def length(self) -> int:
        return sum(map(len, self.strings))


class ResponseJson(Struct, frozen=True):
    """A response object, as two JSON objects that are joined when it is sent."""

    own: bytes
    shared: bytes  # The instructions, tools and output format, which are large and the same on every turn.

    def join(self) -> bytes:
        return b"%b,%b" % (self.own[:-1], self.shared[1:])


@dataclass(eq=False, slots=True)
class _Node:
    parent: "_Node | None"
    value: Entry | bytes
    references: int = 0  # Its children, and the responses that point to it.


@dataclass(frozen=True, slots=True)
class _Response:
    own: bytes
    shared: _Node
    last: _Node
    item_ids: tuple[str, ...]

    @property
    def size_bytes(self) -> int:
        return _size_bytes(self.own) + _OVERHEAD_BYTES * len(self.item_ids)


def _size_bytes(value: Entry | bytes) -> int:
    texts = [value] if isinstance(value, bytes) else value.strings
    return _OVERHEAD_BYTES + sum(map(sys.getsizeof, texts))


class _KeyStore:
    def __init__(self) -> None:
        self.responses: OrderedDict[str, _Response] = OrderedDict()  # The least recently used is first.
        self.items: dict[str, Entry] = {}
        self.size_bytes = 0
        self._nodes: dict[tuple[_Node | None, Entry | bytes], _Node] = {}

    def add(
        self, response_id: str, json: ResponseJson, inputs: Sequence[Entry], outputs: Mapping[str, Entry]
    ) -> None:
        last = self._acquire([*inputs, *outputs.values()])
        response = _Response(json.own, self._acquire([json.shared]), last, tuple(outputs))
        self.responses[response_id] = response
        self.size_bytes += response.size_bytes
        # The tree's own entries are used, since an equal reply may have been stored before.
        self.items.update(zip(reversed(response.item_ids), _entries_back_from(last), strict=False))

    def remove(self, response_id: str) -> None:
        response = self.responses.pop(response_id)
        self.size_bytes -= response.size_bytes
        for item_id in response.item_ids:
            del self.items[item_id]
        self._release(response.shared)
        self._release(response.last)

    def _acquire(self, path: Iterable[Entry | bytes]) -> _Node:
        parent = None
        for value in path:
            if (node := self._nodes.get((parent, value))) is None:
                node = self._nodes[parent, value] = _Node(parent, value)
                self.size_bytes += _size_bytes(value)
                if parent:
                    parent.references += 1
            parent = node
        assert parent is not None
        parent.references += 1
        return parent

    def _release(self, node: _Node | None) -> None:
        while node:
            node.references -= 1
            if node.references:
                return
            del self._nodes[node.parent, node.value]
            self.size_bytes -= _size_bytes(node.value)
            node = node.parent


def _entries_back_from(node: _Node | None) -> Iterable[Entry]:
    while node:
        assert isinstance(node.value, Entry)
        yield node.value
        node = node.parent


class ResponseStore:
    """Safe to use from several threads. `owner` identifies a caller's key."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_owner: dict[str, _KeyStore] = {}

    @property
    def size_bytes(self) -> int:
        return sum(store.size_bytes for store in self._by_owner.values())

    def add(
        self,
        owner: str,
        response_id: str,
        json: ResponseJson,
        inputs: Sequence[Entry],
        outputs: Mapping[str, Entry],
        *,
        limit_bytes: float,
    ) -> None:
        """Makes room at the cost of the key that holds the most, so that no key can crowd out the others."""
        values: list[Entry | bytes] = [json.own, json.shared, *inputs, *outputs.values()]
        can_fit = sum(map(_size_bytes, values)) + _OVERHEAD_BYTES * len(outputs) <= limit_bytes
        with self._lock:
            if can_fit and (inputs or outputs):
                self._by_owner.setdefault(owner, _KeyStore()).add(response_id, json, inputs, outputs)
            while self.size_bytes > limit_bytes:
                largest = max(self._by_owner, key=lambda other: self._by_owner[other].size_bytes)
                self._remove(largest, next(iter(self._by_owner[largest].responses)))

    def get(self, owner: str, response_id: str) -> bytes | None:
        with self._lock:
            response = self._use(owner, response_id)
        if response is None:
            return None
        assert isinstance(response.shared.value, bytes)
        return ResponseJson(response.own, response.shared.value).join()

    def conversation(self, owner: str, response_id: str) -> list[Entry] | None:
        """Returns every entry up to the end of a response's output."""
        with self._lock:
            response = self._use(owner, response_id)
        return None if response is None else list(_entries_back_from(response.last))[::-1]

    def item(self, owner: str, item_id: str) -> Entry | None:
        with self._lock:
            store = self._by_owner.get(owner)
            return store.items.get(item_id) if store else None

    def delete(self, owner: str, response_id: str) -> bool:
        """Later responses of the same conversation keep the entries that they need."""
        with self._lock:
            if is_stored := self._use(owner, response_id) is not None:
                self._remove(owner, response_id)
        return is_stored

    def _use(self, owner: str, response_id: str) -> _Response | None:
        store = self._by_owner.get(owner)
        if store is None or response_id not in store.responses:
            return None
        store.responses.move_to_end(response_id)
        return store.responses[response_id]

    def _remove(self, owner: str, response_id: str) -> None:
        store = self._by_owner[owner]
        store.remove(response_id)
        if not store.responses:
            del self._by_owner[owner]
