"""Reads what a GGUF file says of its tokenizer: the tokens, their roles, and the chat templates."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from loaders.checkpoint.gguf_file import GgufModel
from loaders.errors import ModelFolderError

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # the types of tokens
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
_MAX_PIECE_CHARACTERS = 512  # SentencePiece allows no more.


class Splitting(NamedTuple):
    """What a byte-level tokenizer does before it merges. The file has only a name for it."""

    patterns: tuple[str, ...]  # applied one after the other
    ignore_merges: bool = False  # A word that is in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_CASED_WORD}{_CONTRACTION}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    r"\p{N}",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_SPLITTINGS: Mapping[str, Splitting] = {
    name: splitting
    for names, splitting in {
        ("llama-bpe", "llama3", "llama-v3", "falcon3"): Splitting((_LLAMA3,), True, adds_bos=True),
        ("dbrx", "smaug-bpe", "chatglm-bpe"): Splitting((_LLAMA3,)),
        ("glm4",): Splitting((_LLAMA3,), True),
        ("laguna",): Splitting((r"[^\n]+|\n+", _QWEN2)),
        ("qwen2", "deepseek-r1-qwen"): Splitting((_QWEN2,)),
        ("qwen35",): Splitting((_QWEN35,)),
        ("tekken", "pixtral"): Splitting((_TEKKEN,), True, adds_bos=True),
        ("gpt-4o", "llama4", "minimax-m2"): Splitting((_GPT4O,)),
        ("smollm", "command-r", "starcoder", "refact"): Splitting((r"\p{N}", _GPT2)),
        ("gpt-2",): Splitting((_GPT2,)),
        ("deepseek-coder",): Splitting(_DEEPSEEK_CODER),
        ("deepseek-v3",): Splitting(_DEEPSEEK_V3),
    }.items()
    for name in names
}


class _Keys(msgspec.Struct):
    model: str = "none"
    pre: str = "default"
    add_bos_token: bool | None = None
    add_space_prefix: bool = True
    nfc: bool = msgspec.field(name="normalizer.nfc", default=False)
    bos_token_id: int = -1
    eos_token_id: int = -1
    eot_token_id: int = -1
    eom_token_id: int = -1
    unknown_token_id: int = -1
    padding_token_id: int = -1

    def __post_init__(self) -> None:
        if self.model == "llama":  # Old files leave out the ids that SentencePiece has by default.
            self.unknown_token_id = max(self.unknown_token_id, 0)
            self.bos_token_id = 1 if self.bos_token_id < 0 else self.bos_token_id
            self.eos_token_id = 2 if self.eos_token_id < 0 else self.eos_token_id


class GgufVocabulary:
    """The constructor needs only the header, so a hub model is refused before it is downloaded."""

    def __init__(self, model: GgufModel) -> None:
        self._model = model
        self.keys = keys = model.read_keys(_PREFIX, _Keys)
        if keys.model not in ("llama", "gpt2", "gemma4"):
            raise self._error(f"has the tokenizer {keys.model!r:.100}. gpuloom reads llama, gpt2 and gemma4")
        if keys.model == "gpt2" and keys.pre not in _SPLITTINGS:
            problem = "no pre-tokenizer" if keys.pre == "default" else f"the pre-tokenizer {keys.pre!r:.100}"
            raise self._error(f"names {problem}. gpuloom splits text as these do: {', '.join(_SPLITTINGS)}")
        self.is_sentencepiece = keys.model == "llama"
        self.splitting = _SPLITTINGS[keys.pre] if keys.model == "gpt2" else None
        names = "tokens", "token_type", "scores" if self.is_sentencepiece else "merges"
        if missing := [name for name in names if _PREFIX + name not in model.arrays]:
            raise self._error(f"lacks {_PREFIX}{missing[0]}")
        lengths = {model.arrays[_PREFIX + name].length for name in names if name != "merges"}
        if len(lengths) > 1 or 0 in lengths:
            raise self._error("does not have one type, and one score, for each token")
        (self._size,) = lengths

    @cached_property
    def tokens(self) -> list[str]:
        return self._model.read_array(f"{_PREFIX}tokens", str)

    @cached_property
    def types(self) -> list[int]:
        return self._model.read_array(f"{_PREFIX}token_type", int)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @property
    def end_ids(self) -> set[int]:
        """The ends of a text, of a turn, and of a message that calls a tool."""
        ids = self.keys.eos_token_id, self.keys.eot_token_id, self.keys.eom_token_id
        return {token_id for token_id in ids if 0 <= token_id < self._size}

    def tokenizer_config(self) -> dict[str, Any]:
        """Returns the fields of a `TokenizerConfig`."""
        keys, metadata = self.keys, self._model.metadata
        # Phi-3's added tokens absorb the white space after them, which no key says.
        strips = self.is_sentencepiece and metadata.get("general.architecture") == "phi3"
        added = {
            index: {
                "content": text,
                "special": kind != USER_DEFINED,
                "rstrip": strips and text not in _PHI3_UNSTRIPPED,
            }
            for index, (text, kind) in enumerate(zip(self.tokens, self.types, strict=True))
            if text and kind in (UNKNOWN, CONTROL, USER_DEFINED)
        }
        ids = {"bos_token": keys.bos_token_id, "eos_token": keys.eos_token_id}
        ids |= {"unk_token": keys.unknown_token_id, "pad_token": keys.padding_token_id}
        adds_bos = keys.add_bos_token
        # Early files of Gemma 4 wrongly deny the BOS, so llama.cpp overrides them too.
        if adds_bos is None or keys.model == "gemma4":
            adds_bos = self.splitting is None or self.splitting.adds_bos
        return {
            "add_bos_token": adds_bos,
            "add_prefix_space": self.is_sentencepiece and keys.add_space_prefix,
            "added_tokens_decoder": added,
            "named_tokens": {
                role: self.tokens[index] for role, index in ids.items() if 0 <= index < self._size
            },
            "chat_template": {
                key.removeprefix(_TEMPLATE).removeprefix(".") or "default": source
                for key, source in metadata.items()
                if f"{key}.".startswith(f"{_TEMPLATE}.") and isinstance(source, str) and source
            },
        }

    def merges(self) -> list[tuple[str, str]]:
        """Returns the pairs that BPE joins, best first. All their tokens are in the vocabulary."""
        if self.is_sentencepiece:
            return self._merges_by_score()
        ids, pairs = (
            self.ids,
            (merge.partition(" ") for merge in self._model.read_array(f"{_PREFIX}merges", str)),
        )
        return [
            (left, right)
            for left, _, right in pairs
            if right and left in ids and right in ids and left + right in ids
        ]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the token with the highest score."""
        entries = zip(self.tokens, self._model.read_array(f"{_PREFIX}scores", float), self.types, strict=True)
        scores = {token: score for token, score, kind in entries if kind == NORMAL}
        return [
            (token[:cut], token[cut:])
            for token in sorted(scores, key=scores.__getitem__, reverse=True)
            for cut in reversed(range(1, min(len(token), _MAX_PIECE_CHARACTERS)))
            if token[:cut] in scores and token[cut:] in scores
        ]

    def _error(self, problem: str) -> ModelFolderError:
        return ModelFolderError(
            f"{self._model.name} {problem}. Use a newer conversion, or the model's Hugging Face repository."
        )
