"""Keeps a client's text from being read as control tokens, such as the `<|im_end|>` that ends a turn.

A template mixes its own control tokens with the client's text, and the result is one string. So before
rendering, `escape` puts a random string inside each control token that the text spells. `encode` then reads
the intact ones as tokens, and the others as ordinary text. A prompt without any takes the usual path.
"""

import functools
import re
import secrets
from collections.abc import Callable, Collection, Iterable
from itertools import chain, groupby

from loaders.tokenization.tokenizer import Tokenizer

_BRACKETED = re.compile(r"<\S+>|\[\S+\]")
_BARS = ("|", "\uff5c")
_REASONING_AND_CALL_TAGS = "<think></think><tool_call></tool_call><tool_response></tool_response>"


class ControlTokens:
    """Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, template_sources: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        self._markup = "".join([_REASONING_AND_CALL_TAGS, *template_sources])
        # Digits pass unchanged through a template's filters, such as `tojson`, `trim` and `upper`.
        self._separator, self._alias_prefix = _random_digits(), _random_digits()

    def escape(self, text: str, kept: Collection[str] = (), max_count: int = 0) -> tuple[str, int]:
        """Also returns how many control tokens the text spells. Those in `kept` will be read as tokens.

        With `max_count`, this stops after that many, and the result is of no use.
        """

        def separate(found: re.Match[str]) -> str:
            return found[0] if found[1] in kept else found[0] + self._separator

        if not self._pattern.search(text):
            return text, 0
        return self._first_characters.subn(separate, text, max_count)

    def unescape(self, text: str) -> str:
        return text.replace(self._separator, "")

    def within(self, markers: Iterable[str]) -> frozenset[str]:
        """Returns the control tokens that these markers are made of."""
        return frozenset(chain.from_iterable(map(self._pattern.findall, markers)))

    def encode(self, text: str, *, add_bos: bool | None = None) -> list[int]:
        if self._separator not in text:
            return self._tokenizer.encode(text, add_bos=add_bos)
        aliased = self.unescape(self._pattern.sub(lambda found: self._alias(self._ids[found[0]]), text))
        typed = {self._ids[token] for token in self._pattern.findall(aliased)}
        first_alias_id, ids = len(self._tokenizer.pieces), []
        for token_id in self._encode_aliased(aliased):
            if token_id in typed:  # Some vocabularies merge the plain text into the control token.
                piece = self._tokenizer.piece(token_id)
                ids += [self._byte_ids[byte] for byte in piece if byte in self._byte_ids]
            else:
                ids.append(token_id % first_alias_id)
        return self._tokenizer.with_bos(ids, add_bos)

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        added = self._tokenizer.added_tokens.items()
        return {token.content: index for index, token in added if self._is_control(index, token.content)}

    def _is_control(self, token_id: int, text: str) -> bool:
        """Qwen and DeepSeek do not mark all of theirs as special. Gemma's added `<table>` is just a word."""
        if token_id in self._tokenizer.special_ids:
            return len(text.strip()) > 1
        return bool(_BRACKETED.fullmatch(text)) and (text in self._markup or any(map(text.count, _BARS)))

    @functools.cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(_any_of(sorted(self._ids)) or "(?!)")

    @functools.cached_property
    def _first_characters(self) -> re.Pattern[str]:
        """Finds overlapping tokens too."""
        return re.compile(f"(?=({self._pattern.pattern})).", re.DOTALL)

    def _alias(self, token_id: int) -> str:
        return f"<{self._alias_prefix}{token_id}>"

    @functools.cached_property
    def _encode_aliased(self) -> Callable[[str], list[int]]:
        """Knows each control token only by its alias, to which it gives an id beyond the vocabulary."""
        added = dict(self._tokenizer.added_tokens)
        for token_id in self._ids.values():
            alias = added.pop(token_id).model_copy(update={"content": self._alias(token_id)})
            added[token_id + len(self._tokenizer.pieces)] = alias
        return self._tokenizer.encoder_with(added)

    @functools.cached_property
    def _byte_ids(self) -> dict[int, int]:
        return {piece[0]: index for index, piece in enumerate(self._tokenizer.pieces) if len(piece) == 1}


def _random_digits() -> str:
    return f"{secrets.randbelow(10**20):020}"


def _any_of(texts: list[str]) -> str:
    """Returns a pattern for the longest of these sorted texts.

    It is a trie, since a plain alternation would try each of a thousand tokens at every `<`.
    """
    branches = [
        re.escape(first) + _any_of([text[1:] for text in group]) if first else ""
        for first, group in groupby(texts, lambda text: text[:1])
    ]
    return f"(?:{'|'.join(reversed(branches))})" if len(branches) > 1 else "".join(branches)
