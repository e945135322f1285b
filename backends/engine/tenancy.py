"""A sequence's pages: finding its prefix in the cache, claiming the rest, and offering them for reuse."""

from backends.engine.pages import EMPTY_PREFIX, PageKey, PagePool
from backends.engine.sequence import Sequence


class Tenancy:
    def __init__(self, pages: int, page_tokens: int) -> None:
        self.pool = PagePool(pages)
        self.page_tokens = page_tokens

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def move_in(self, parts: tuple[Sequence, ...], headroom_pages: int) -> bool:
        """Gives pages for all their known tokens, so that no prefill stalls halfway, or gives none."""
        found = [self._cached_prefix(part) for part in parts]
        shared = [page for pages, _ in found for page in pages]
        fresh = sum(self.pages_for(part.length) for part in parts) - len(shared)
        revived = sum(self.pool.holders[page] == 0 for page in set(shared))
        if fresh + revived + headroom_pages > self.pool.available:
            return False
        self.pool.share(shared)
        for part, (pages, prefix) in zip(parts, found, strict=True):
            part.pages.extend(pages)
            part.published_pages, part.prefix = len(pages), prefix
            part.computed = len(pages) * self.page_tokens
            self.extend(part, part.length)
        return True

    def extend(self, sequence: Sequence, tokens: int) -> int:
        """Takes free pages until it has room for that many tokens. Returns how many of them fit."""
        while len(sequence.pages) * self.page_tokens < tokens and self.pool.available:
            sequence.pages.append(self.pool.take())
        return min(tokens, len(sequence.pages) * self.page_tokens)

    def publish(self, sequence: Sequence) -> None:
        full_pages = min(sequence.computed, len(sequence.tokens)) // self.page_tokens
        while (number := sequence.published_pages) < full_pages:
            key = self._page_key(sequence, number, sequence.prefix)
            sequence.prefix = self.pool.publish(key, sequence.pages[number])
            sequence.published_pages += 1

    def move_out(self, sequence: Sequence) -> None:
        for part in sequence.parts:
            self.pool.release(part.pages)
            del part.pages[:]
            part.computed = part.drafted = part.published_pages = 0

    def _cached_prefix(self, sequence: Sequence) -> tuple[list[int], int]:
        # Positions whose results are needed have to be computed, cached or not.
        reusable_tokens = sequence.unscored.start if sequence.unscored else sequence.length - 1
        pages: list[int] = []
        # Keys that are turned otherwise, or made with other adapters, are another text's.
        prefix = EMPTY_PREFIX - sequence.rope_tokens - (sequence.mix << 32)
        for number in range(reusable_tokens // self.page_tokens):
            found = self.pool.find(self._page_key(sequence, number, prefix))
            if found is None:
                break
            page, prefix = found
            pages.append(page)
        return pages, prefix

    def _page_key(self, sequence: Sequence, number: int, prefix: int) -> PageKey:
        start = number * self.page_tokens
        return prefix, sequence.tokens[start : start + self.page_tokens].tobytes()
