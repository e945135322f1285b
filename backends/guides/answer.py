"""Holds the text that a client sees as the answer to a grammar."""

from backends.guides.matcher import Matcher
from backends.guides.vocabulary import Mask, Vocabulary


class Answer:
    """A reply loses the space that SentencePiece puts before its first word.

    An answer that begins with such a token follows `spaced`, the same grammar behind one space.
    """

    def __init__(self, vocabulary: Vocabulary, plain: Matcher, spaced: Matcher | None) -> None:
        self._vocabulary = vocabulary
        self._plain = self._matcher = plain
        self._spaced = spaced

    @property
    def taken_tokens(self) -> int:
        return self._matcher.taken_tokens

    def take(self, token_id: int, opens_output: bool) -> bool:
        if self._spaced and not self.taken_tokens:
            loses_space = opens_output and self._vocabulary.spaced[token_id]
            self._matcher = self._spaced if loses_space else self._plain
        return self._matcher.take(token_id)

    def cut_back(self, kept_tokens: int) -> None:
        self._matcher.cut_back(kept_tokens)

    def allowed(self, opens_output: bool) -> Mask:
        if self.taken_tokens:
            return self._matcher.allowed()
        mask = self._plain.allowed()
        if self._spaced and opens_output:
            spaced = self._vocabulary.spaced
            return (mask & ~spaced) | (self._spaced.allowed() & spaced)
        return mask
