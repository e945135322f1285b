"""Reads a model from where it is stored: a Hugging Face folder, or a GGUF file. All of it blocks."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from loaders.checkpoint import Checkpoint, find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.checkpoint.gguf_config import read_gguf_spec
from loaders.checkpoint.gguf_file import is_gguf, open_gguf
from loaders.checkpoint.gguf_tensors import GgufTensors
from loaders.checkpoint.vision import PREPROCESSOR_FILES, find_vision_tensors, read_vision
from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_json_object, read_optional_json
from loaders.models.quantization_config import SIDE_FILES
from loaders.models.spec import ModelSpec
from loaders.models.vision import Vision
from loaders.sources.fingerprint import Fingerprint, take_fingerprint
from loaders.sources.hub import TOKENIZER_FILES
from loaders.tokenization.gguf_tokenizer import load_gguf_tokenizer
from loaders.tokenization.gguf_vocabulary import GgufVocabulary
from loaders.tokenization.json_tokenizer import load_json_tokenizer
from loaders.tokenization.model_text import END_OF_TURN_TOKENS, SamplingDefaults, TextSource, token_ids
from loaders.tokenization.sentencepiece_tokenizer import load_sentencepiece_tokenizer
from loaders.tokenization.tokenizer import Tokenizer
from loaders.tokenization.tokenizer_config import TokenizerConfig, read_tokenizer_config

# A GGUF file names at most three end tokens, where generation_config.json had a list.
_GGUF_END_TOKENS = (*END_OF_TURN_TOKENS, "<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<eos>")
_GGUF_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


class ModelSource(TextSource, Protocol):
    def check_readable(self) -> None:
        """Raises ModelFolderError if the model's description is absent, or is still being copied."""

    def read_spec(self, with_mtp: bool = False) -> ModelSpec:
        """Needs no weights, and refuses what it can before they are downloaded."""

    def read_vision(self, spec: ModelSpec) -> Vision:
        """Raises ModelFolderError, with the reason as a clause, if the model cannot be given images."""

    def find_checkpoint(self, spec: ModelSpec) -> Checkpoint: ...

    def fingerprint(self, checkpoint: Checkpoint) -> Fingerprint:
        """Covers the weights and the tokenizer."""


def open_source(path: Path) -> ModelSource:
    return GgufSource(path) if is_gguf(path) else FolderSource(path)


@dataclass(frozen=True)
class FolderSource:
    path: Path

    def check_readable(self) -> None:
        read_json_object(self.path / "config.json")

    def read_spec(self, with_mtp: bool = False) -> ModelSpec:
        return read_model_spec(self.path, with_mtp)

    def read_vision(self, spec: ModelSpec) -> Vision:
        return read_vision(self.path, spec)

    def find_checkpoint(self, spec: ModelSpec) -> Checkpoint:
        return find_checkpoint(self.path, spec) | find_vision_tensors(self.path, spec)

    def fingerprint(self, checkpoint: Checkpoint) -> Fingerprint:
        weight_files = (tensor.values.path for tensor in checkpoint.values())
        return take_fingerprint(
            self.path, {*TOKENIZER_FILES, *SIDE_FILES, *PREPROCESSOR_FILES, *weight_files}
        )

    def read_tokenizer_config(self) -> TokenizerConfig:
        return read_tokenizer_config(self.path)

    def load_tokenizer(self, config: TokenizerConfig) -> Tokenizer:
        if os.path.lexists(path := self.path / "tokenizer.json"):
            return load_json_tokenizer(path, config)
        if os.path.lexists(path := self.path / "tokenizer.model"):
            return load_sentencepiece_tokenizer(path, config)
        remedy = "Copy one from the model's repository."
        if os.path.lexists(self.path / "tekken.json"):
            remedy = (
                "gpuloom does not read Mistral's tekken.json. Use a copy of the model with tokenizer.json."
            )
        raise ModelFolderError(f"{self.path} has neither tokenizer.json nor tokenizer.model. {remedy}")

    def read_eos_ids(self, tokenizer: Tokenizer) -> frozenset[int]:
        """Collects `eos_token_id` from config.json and generation_config.json. Each is an id or a list."""
        ids: set[int] = set()
        for path in (self.path / "config.json", self.path / "generation_config.json"):
            value = read_optional_json(path).get("eos_token_id")
            listed = value if isinstance(value, list) else [] if value is None else [value]
            if any(type(token_id) is not int for token_id in listed):
                raise ModelFolderError(
                    f"{path}: eos_token_id is {value!r}. It must be an id or a list of ids."
                )
            ids.update(token_id for token_id in listed if token_id >= 0)
        return frozenset(ids)

    def read_sampling_defaults(self) -> SamplingDefaults:
        path = self.path / "generation_config.json"
        return SamplingDefaults.parse(read_optional_json(path), path)


@dataclass(frozen=True)
class GgufSource:
    path: Path  # of any part of a split set

    def check_readable(self) -> None:
        open_gguf(self.path)

    def read_spec(self, with_mtp: bool = False) -> ModelSpec:
        spec = read_gguf_spec(open_gguf(self.path), with_mtp)
        self._vocabulary()  # This refuses an unknown tokenizer.
        return spec

    def read_vision(self, spec: ModelSpec) -> Vision:
        raise ModelFolderError(
            "gpuloom cannot read a GGUF model's mmproj file. Serve the model's safetensors to read images"
        )

    def find_checkpoint(self, spec: ModelSpec) -> Checkpoint:
        return GgufTensors(open_gguf(self.path), spec).checkpoint()

    def fingerprint(self, checkpoint: Checkpoint) -> Fingerprint:
        return take_fingerprint(self.path, [part.path for part in open_gguf(self.path).parts])

    def read_tokenizer_config(self) -> TokenizerConfig:
        return TokenizerConfig.model_validate(self._vocabulary().tokenizer_config())

    def load_tokenizer(self, config: TokenizerConfig) -> Tokenizer:
        return load_gguf_tokenizer(self._vocabulary(), config)

    def read_eos_ids(self, tokenizer: Tokenizer) -> frozenset[int]:
        by_name = token_ids(tokenizer, *_GGUF_END_TOKENS) & tokenizer.added_tokens.keys()
        return frozenset(self._vocabulary().end_ids | by_name)

    def read_sampling_defaults(self) -> SamplingDefaults:
        stored = open_gguf(self.path).read_keys("general.sampling.", dict[str, Any])
        keys = {name: _GGUF_SAMPLING_KEYS.get(name, name) for name in SamplingDefaults.model_fields}
        values = {name: stored[key] for name, key in keys.items() if key in stored}
        return SamplingDefaults.parse(values, self.path)

    def _vocabulary(self) -> GgufVocabulary:
        return GgufVocabulary(open_gguf(self.path))
