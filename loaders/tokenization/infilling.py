"""Prompts for fill-in-the-middle, in the style that a model's vocabulary shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loaders.tokenization.tokenizer import Tokenizer


class _Style(NamedTuple):
    prefix: str  # Each of these three is the token that comes before that part.
    suffix: str
    middle: str | None  # None if the suffix comes first, and the middle continues the prefix.
    ends: tuple[str, ...]  # These end the middle, though a model's config may not list them.


_STYLES = (
    # Qwen and CodeGemma
    _Style(
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    ),
    # StarCoder and Granite
    _Style("<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<|endoftext|>", "<fim_pad>", "<file_sep>")),
    # CodeLlama
    _Style("▁<PRE>", "▁<SUF>", "▁<MID>", ("▁<EOT>",)),
    # Codestral
    _Style("[PREFIX]", "[SUFFIX]", None, ()),
    # DeepSeek, whose bars are full-width ones
    _Style("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>", ("<|EOT|>",)),
)
# Encoding a text after this character, which merges with nothing, leaves out the tokenizer's prefix space.
_ANCHOR = "\N{WHITE SMILING FACE}"


@dataclass(frozen=True)
class Infilling:
    tokenizer: Tokenizer
    prefix_id: int
    suffix_id: int
    middle_id: int | None
    end_ids: frozenset[int]

    def prompt(self, prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
        if self.middle_id is None:
            return [self.suffix_id, *suffix, self.prefix_id, *prefix]
        return [self.prefix_id, *prefix, self.suffix_id, *suffix, self.middle_id]

    def encode_suffix(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """The suffix may begin in the middle of a word, so it gets no prefix space."""
        if not self.tokenizer.adds_prefix_space:
            return encode(text)
        return encode(_ANCHOR + text)[len(encode(_ANCHOR)) :]


def find_infilling(tokenizer: Tokenizer) -> Infilling | None:
    ids = {piece: token_id for token_id, piece in enumerate(tokenizer.pieces) if piece[-1:] in (b">", b"]")}

    def find(name: str | None) -> int | None:
        return ids.get(name.encode(), ids.get(name.replace("▁", " ").encode())) if name else None

    for style in _STYLES:
        prefix_id, suffix_id, middle_id = find(style.prefix), find(style.suffix), find(style.middle)
        if prefix_id is not None and suffix_id is not None and (middle_id is not None or not style.middle):
            ends = map(find, (style.prefix, style.suffix, style.middle, *style.ends))
            end_ids = frozenset(token_id for token_id in ends if token_id is not None)
            return Infilling(tokenizer, prefix_id, suffix_id, middle_id, end_ids)
    return None
