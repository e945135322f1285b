"""The accounts of the KV cache: who holds which page, and which pages hold a known prefix."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

EMPTY_PREFIX = 0

# A page's content is named by the prefix before it and its own tokens. A prefix is known by a serial
# number that is never reused, so equal keys mean equal text: there is no hash that could collide.
PageKey = tuple[int, bytes]


class PagePool:
    def __init__(self, pages: int) -> None:
        self.total = pages
        self.holders = [0] * pages
        self.drafted: set[int] = set()  # full pages that the draft model has read too
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # indexed but unheld, longest unused first
        self._index: dict[PageKey, tuple[int, int]] = {}  # -> page, prefix that ends with it
        self._keys: dict[int, PageKey] = {}
        self._last_prefix = EMPTY_PREFIX

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._index[self._keys.pop(page)]
        self.holders[page] = 1
        self.drafted.discard(page)
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self.holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: it is of use only while those before it are cached, so it should go before them.
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page] == 0:
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def find(self, key: PageKey) -> tuple[int, int] | None:
        """The page with this content, and the prefix that ends with it."""
        return self._index.get(key)

    def publish(self, key: PageKey, page: int) -> int:
        """Offers a full page for reuse, unless its content is known. Returns the prefix that ends with it."""
        if key not in self._index:
            self._last_prefix += 1
            self._index[key] = (page, self._last_prefix)
            self._keys[page] = key
        return self._index[key][1]
