"""Loads tokenizer.json, through the `tokenizers` library."""

import copy
import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_text
from loaders.tokenization.tokenizer import Tokenizer
from loaders.tokenization.tokenizer_config import AddedToken, TokenizerConfig

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def load_json_tokenizer(path: Path, config: TokenizerConfig) -> Tokenizer:
    source = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise ModelFolderError(f"{path} is not a tokenizer: {error}. Download it again.") from error
    # Some files keep these settings from training, which would truncate or pad every prompt.
    backend.no_truncation()
    backend.no_padding()
    return wrap_backend(backend, config)


def wrap_backend(backend: Any, config: TokenizerConfig) -> Tokenizer:
    for token_id, token in sorted(config.added_tokens.items()):
        if backend.id_to_token(token_id) is None:
            backend.add_tokens([tokenizers.AddedToken(**token.model_dump())])
    # A special token must never be split, even if the file lists it as an ordinary vocabulary entry.
    added_texts = {token.content for token in backend.get_added_tokens_decoder().values()}
    plain_specials = sorted(config.special_texts - added_texts)
    backend.add_special_tokens([text for text in plain_specials if backend.token_to_id(text) is not None])

    def encode(text: str) -> list[int]:
        # Only the batch calls release the GIL, and this one also skips the offsets.
        return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    @functools.cache
    def literal_backend() -> tokenizers.Tokenizer:
        # The flag is state of the tokenizer, which threads share, so it is set on a lazily made copy.
        clone: tokenizers.Tokenizer = copy.deepcopy(backend)
        clone.encode_special_tokens = True
        return clone

    def encode_literally(text: str) -> list[int]:
        return list(literal_backend().encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def named_id(role: str) -> int | None:
        return backend.token_to_id(config.named_tokens[role]) if role in config.named_tokens else None

    added, specials = backend.get_added_tokens_decoder(), config.special_texts
    leading_id = _leading_special_id(backend)
    pieces, adds_prefix_space = _read_pieces(backend)
    special_ids = (index for index, token in added.items() if token.special or token.content in specials)
    return Tokenizer(
        encode_raw=encode,
        encode_literally=encode_literally,
        encoder_with=functools.partial(_encoder_with, backend),
        added_tokens={
            index: AddedToken.model_validate(token, from_attributes=True) for index, token in added.items()
        },
        pieces=pieces,
        special_ids=frozenset(special_ids),
        bos_id=named_id("bos_token") if leading_id is None else leading_id,
        eos_id=named_id("eos_token"),
        adds_bos=leading_id is not None if config.add_bos_token is None else config.add_bos_token,
        adds_prefix_space=adds_prefix_space,
    )


def _encoder_with(backend: Any, added: Mapping[int, AddedToken]) -> Callable[[str], list[int]]:
    variant = tokenizers.Tokenizer(backend.model)  # This shares the vocabulary, and copies nothing.
    variant.normalizer, variant.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    variant.add_tokens([tokenizers.AddedToken(**token.model_dump()) for token in added.values()])
    wanted_ids = {variant.token_to_id(token.content): token_id for token_id, token in added.items()}

    def encode(text: str) -> list[int]:
        ids = variant.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [wanted_ids.get(token_id, token_id) for token_id in ids]

    return encode


def _leading_special_id(backend: Any) -> int | None:
    """Returns the token that the post-processor prepends, if any."""
    probe = backend.encode("a", add_special_tokens=True)
    return int(probe.ids[0]) if probe.special_tokens_mask[:1] == [1] else None


def _read_pieces(backend: Any) -> tuple[list[bytes], bool]:
    """Returns each token's bytes, and whether the decoder strips a leading space."""
    vocabulary: dict[str, int] = backend.get_vocab(with_added_tokens=True)
    pieces = [b""] * (max(vocabulary.values(), default=0) + 1)
    decoder = backend.decoder
    decoder_json = decoder.__getstate__() if decoder else b""
    if b'"ByteLevel"' in decoder_json:
        table = _byte_level_table()
        for token, token_id in vocabulary.items():
            try:
                pieces[token_id] = token.translate(table).encode("latin-1")
            except UnicodeEncodeError:
                pieces[token_id] = token.encode()
        for token_id, added in backend.get_added_tokens_decoder().items():
            pieces[token_id] = added.content.encode()
        return pieces, False

    decode = decoder.decode if decoder else " ".join
    adds_prefix_space = False
    for token, token_id in vocabulary.items():
        if b'"ByteFallback"' in decoder_json and (byte := _BYTE_TOKEN.fullmatch(token)):
            pieces[token_id] = bytes.fromhex(byte[1])
        else:
            # Decoders treat the first token specially, so a token is decoded in second position.
            first = decode([token])
            second = decode([token, token])[len(first) :]
            pieces[token_id] = second.encode()
            adds_prefix_space |= second == f" {first}"
    return pieces, adds_prefix_space


def _byte_level_table() -> dict[int, int]:
    """Byte-level vocabularies write a printable byte as itself, and the others as U+0100 onward."""
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {0x100 + index: byte for index, byte in enumerate(unprintable)}
