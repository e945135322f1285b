"""Builds a `tokenizers` tokenizer from a GGUF file's vocabulary, to give the ids that llama.cpp gives."""

import dataclasses

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from loaders.tokenization.gguf_vocabulary import UNUSED, GgufVocabulary, Splitting
from loaders.tokenization.json_tokenizer import wrap_backend
from loaders.tokenization.tokenizer import Tokenizer
from loaders.tokenization.tokenizer_config import TokenizerConfig

_SPACE = "\u2581"


def load_gguf_tokenizer(vocabulary: GgufVocabulary, config: TokenizerConfig) -> Tokenizer:
    if vocabulary.splitting:
        backend = _byte_level_backend(vocabulary, vocabulary.splitting)
    else:
        backend = _metaspace_backend(vocabulary, config)
    backend.add_tokens(
        [tokenizers.AddedToken(**token.model_dump()) for token in config.added_tokens.values()]
    )
    tokenizer = wrap_backend(backend, config)
    # The converter pads the vocabulary to the size of the embedding, with tokens such as [PAD151665].
    pieces = [
        b"" if kind == UNUSED else tokenizer.piece(index) for index, kind in enumerate(vocabulary.types)
    ]
    return dataclasses.replace(tokenizer, pieces=pieces)


def _byte_level_backend(vocabulary: GgufVocabulary, splitting: Splitting) -> tokenizers.Tokenizer:
    model = models.BPE(vocabulary.ids, vocabulary.merges(), ignore_merges=splitting.ignore_merges)
    splits = (pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.NFC() if vocabulary.keys.nfc else None
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Sequence([*splits, to_bytes]),
        decoders.ByteLevel(),
    )
    return backend


def _metaspace_backend(vocabulary: GgufVocabulary, config: TokenizerConfig) -> tokenizers.Tokenizer:
    """As in llama.cpp, the text after an added token gets the prefix space too."""
    unknown = config.named_tokens.get("unk_token")
    model = models.BPE(vocabulary.ids, vocabulary.merges(), unk_token=unknown, byte_fallback=True)
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if config.add_prefix_space:
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return backend
