"""Reads tokenizer_config.json, and the older files that hold parts of it."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, ValidationError

from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_optional_json

_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


class AddedToken(BaseModel, frozen=True):
    content: str
    special: bool = False
    lstrip: bool = False  # absorbs the whitespace before the token
    rstrip: bool = False
    normalized: bool = False
    single_word: bool = False


_TokenText = Annotated[str, BeforeValidator(lambda v: v.get("content") if isinstance(v, dict) else v)]


class _NamedTemplate(BaseModel):
    name: str
    template: str


class TokenizerConfig(BaseModel, frozen=True):
    add_bos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool = False  # With SentencePiece, the text after an added token also gets the prefix space.
    added_tokens: dict[NonNegativeInt, AddedToken] = Field(alias="added_tokens_decoder")
    additional_special_tokens: list[_TokenText] = []
    named_tokens: dict[str, _TokenText]  # such as {"bos_token": "<s>"}
    chat_template: str | list[_NamedTemplate] | dict[str, str] = {}

    @property
    def chat_templates(self) -> dict[str, str]:
        """The templates by name. An unnamed one is called "default"."""
        if isinstance(given := self.chat_template, str):
            return {"default": given} if given else {}
        return {entry.name: entry.template for entry in given} if isinstance(given, list) else given

    @cached_property
    def special_texts(self) -> frozenset[str]:
        flagged = (token.content for token in self.added_tokens.values() if token.special)
        return frozenset((*self.named_tokens.values(), *self.additional_special_tokens, *flagged))


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    values: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json", "chat_template.json"):
        values |= read_optional_json(folder / name)
    if "added_tokens_decoder" not in values:
        # Older folders list added tokens in a separate file, and their special_tokens_map.json wins.
        values |= read_optional_json(folder / "special_tokens_map.json")
        added = read_optional_json(folder / "added_tokens.json")
        values["added_tokens_decoder"] = {str(index): {"content": text} for text, index in added.items()}
    if isinstance(extra := values.get("extra_special_tokens"), list):
        values.setdefault("additional_special_tokens", extra)
    values["named_tokens"] = {role: values[role] for role in _TOKEN_ROLES if values.get(role)}
    try:
        return TokenizerConfig.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"][:2] if part != "named_tokens")
        raise ModelFolderError(f"{folder / 'tokenizer_config.json'}: {key}: {problem['msg']}.") from error
