"""Loads tokenizer.model, through sentencepiece."""

import re
from pathlib import Path
from typing import Any

import sentencepiece

from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_bytes
from loaders.tokenization.tokenizer import Tokenizer
from loaders.tokenization.tokenizer_config import AddedToken, TokenizerConfig

_SPACE = "\u2581"
# Protobuf merges what is appended to a message. This is `normalizer_spec {add_dummy_prefix: false,
# remove_extra_whitespaces: false}`, which not every sentencepiece release has a call for.
_KEEP_SPACES_AS_GIVEN = bytes.fromhex("1a04 1800 2000")
_MAX_TOKEN_ID = 2**24  # keeps a mistyped id from allocating a huge table of pieces


class _Encoder:
    """Splits the text at control and added tokens first, because sentencepiece does not match those.

    As in transformers, the prefix space goes before the text unless it starts with a space or an added
    token. It also goes after added tokens, but only for `legacy` tokenizers.
    """

    def __init__(self, model: Any, added: dict[int, AddedToken], prefix_space: bool, legacy: bool) -> None:
        self._processor = model
        self._added = {token.content: (token_id, token) for token_id, token in added.items() if token.content}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._prefix_space = prefix_space
        self._legacy = legacy

    def __call__(self, text: str) -> list[int]:
        parts = self._added_pattern.split(text)  # plain, added, plain, ..., plain
        ids: list[int] = []
        for index in range(0, len(parts), 2):
            plain = parts[index]
            if index > 0:
                token_id, before = self._added[parts[index - 1]]
                ids.append(token_id)
                plain = plain.lstrip() if before.rstrip else plain
            if index + 1 < len(parts) and self._added[parts[index + 1]][1].lstrip:
                plain = plain.rstrip()
            if not plain:
                continue
            if self._prefix_space and (index == 0 or self._legacy) and not plain.startswith((" ", _SPACE)):
                plain = f" {plain}"
            ids += self._processor.encode([plain], num_threads=1)[0]
        return ids


def load_sentencepiece_tokenizer(path: Path, config: TokenizerConfig) -> Tokenizer:
    model = read_bytes(path)
    try:
        as_trained = sentencepiece.SentencePieceProcessor(model_proto=model)
        has_prefix_space = as_trained.normalize("a").startswith(_SPACE)
        processor = sentencepiece.SentencePieceProcessor(model_proto=model + _KEEP_SPACES_AS_GIVEN)
    except (RuntimeError, OSError, ValueError) as error:
        raise ModelFolderError(
            f"{path} is not a SentencePiece model. Download it again, or add the model's tokenizer.json."
        ) from error
    prefix_space = has_prefix_space if config.add_prefix_space is None else config.add_prefix_space

    pieces: list[bytes] = []
    added: dict[int, AddedToken] = {}
    for token_id in range(processor.get_piece_size()):
        piece = processor.id_to_piece(token_id)
        if processor.is_control(token_id) or processor.is_unknown(token_id) or piece in config.special_texts:
            added[token_id] = AddedToken(content=piece, special=True)
        is_byte = processor.is_byte(token_id)
        pieces.append(bytes.fromhex(piece[3:5]) if is_byte else piece.replace(_SPACE, " ").encode())
    added |= config.added_tokens
    if max(added) > _MAX_TOKEN_ID:
        raise ModelFolderError(f"{path.parent}: the added token id {max(added)} is beyond any vocabulary.")
    pieces += [b""] * (max(added) + 1 - len(pieces))
    for token_id, token in added.items():
        pieces[token_id] = token.content.replace(_SPACE, " ").encode()
    ids_by_text = {token.content: token_id for token_id, token in added.items()}

    def named_id(role: str, default_id: int) -> int | None:
        return ids_by_text.get(config.named_tokens.get(role, ""), default_id if default_id >= 0 else None)

    special_ids = frozenset(
        index for index, token in added.items() if token.special or token.content in config.special_texts
    )
    ordinary = {index: token for index, token in added.items() if index not in special_ids}
    return Tokenizer(
        encode_raw=_Encoder(processor, added, prefix_space, config.legacy),
        encode_literally=_Encoder(processor, ordinary, prefix_space, config.legacy),
        encoder_with=lambda tokens: _Encoder(processor, dict(tokens), prefix_space, config.legacy),
        added_tokens=added,
        pieces=pieces,
        special_ids=special_ids,
        bos_id=named_id("bos_token", processor.bos_id()),
        eos_id=named_id("eos_token", processor.eos_id()),
        adds_bos=config.add_bos_token is not False,
        adds_prefix_space=prefix_space,
    )
