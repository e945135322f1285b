"""What the JSON files beside a tokenizer say about it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, NonNegativeInt, ValidationError

from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_optional_json

_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


class AddedToken(BaseModel, frozen=True):
    content: str
    special: bool = False
    lstrip: bool = False  # swallows the white space before it
    rstrip: bool = False
    normalized: bool = False
    single_word: bool = False


_TokenText = Annotated[str, BeforeValidator(lambda v: v.get("content") if isinstance(v, dict) else v)]


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _Stated(BaseModel):
    add_bos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    added_tokens_decoder: dict[NonNegativeInt, AddedToken] = {}
    additional_special_tokens: list[_TokenText] = []
    roles: dict[str, _TokenText] = {}
    chat_template: str | list[_NamedTemplate] | dict[str, str] = {}


@dataclass(frozen=True)
class TokenizerConfig:
    named_tokens: dict[str, str]  # "bos_token" -> "<s>"
    special_texts: frozenset[str]
    added_tokens: dict[int, AddedToken]
    add_bos_token: bool | None
    add_prefix_space: bool | None
    legacy: bool  # SentencePiece: the text after an added token gets the prefix space too
    chat_templates: dict[str, str]  # by name; a lone one is "default"


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    values: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json", "chat_template.json"):
        values |= read_optional_json(folder / name)
    if "added_tokens_decoder" not in values:
        # Older folders list their added tokens apart, and there special_tokens_map.json has the last word.
        values |= read_optional_json(folder / "special_tokens_map.json")
        added = read_optional_json(folder / "added_tokens.json")
        values["added_tokens_decoder"] = {str(index): {"content": text} for text, index in added.items()}
    if isinstance(extra := values.get("extra_special_tokens"), list):
        values.setdefault("additional_special_tokens", extra)
    values["roles"] = {role: values[role] for role in _TOKEN_ROLES if values.get(role)}
    try:
        stated = _Stated.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"][:2] if part != "roles")
        raise ModelFolderError(f"{folder / 'tokenizer_config.json'}: {key}: {problem['msg']}.") from error

    templates = stated.chat_template
    if isinstance(templates, str):
        templates = {"default": templates} if templates else {}
    elif isinstance(templates, list):
        templates = {entry.name: entry.template for entry in templates}
    flagged = (token.content for token in stated.added_tokens_decoder.values() if token.special)
    return TokenizerConfig(
        named_tokens=stated.roles,
        special_texts=frozenset((*stated.roles.values(), *stated.additional_special_tokens, *flagged)),
        added_tokens=stated.added_tokens_decoder,
        add_bos_token=stated.add_bos_token,
        add_prefix_space=stated.add_prefix_space,
        legacy=bool(stated.legacy),
        chat_templates=templates,
    )
