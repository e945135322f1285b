"""Finds a sentence-transformers folder, and reads the model's sizes from its config files."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Literal

import msgspec

from loaders.checkpoint.weight_files import WEIGHT_FILES, weight_file_sets
from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_json_object, read_optional_json, read_text
from loaders.settings.model import EmbeddingSettings
from loaders.sources.fingerprint import Fingerprint, take_fingerprint
from loaders.sources.hub import ENCODER_VOCABULARIES, TOKENIZER_FILES, explain_hub_error, locate_embedder

_LIBRARY = "sentence_transformers."
_HEAD_MODULES = ("Pooling", "Dense", "LayerNorm", "Normalize")
_SETTING_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json", "tokenizer_config.json")
_VOCABULARY_FILES = (*ENCODER_VOCABULARIES, "vocab.json", "merges.txt")
_MODULE_FILES = ("config.json", *WEIGHT_FILES)
MAX_TEXT_TOKENS = 8192  # Attention masks grow with the square of this.
MIN_BATCH_TOKENS = 4096
# Any other family is assumed to have a gated MLP, which is larger.
_UNGATED = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")


class _Module(msgspec.Struct, frozen=True):
    """An entry of modules.json."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


def _read_modules(folder: Path) -> list[_Module]:
    """Returns the modules after the transformer. With none, sentence-transformers pools by its default."""
    path = folder / "modules.json"
    if not os.path.lexists(path):
        return []
    try:
        modules = msgspec.convert(json.loads(read_text(path)), list[_Module])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ModelFolderError(f"{path} is not a list of modules: {error}. Download it again.") from None
    for position, module in enumerate(modules):
        if not module.type.startswith(_LIBRARY):
            raise ModelFolderError(f"{path} names {module.type!r}, and gpuloom never runs a folder's code.")
        inner = PurePosixPath(module.path)
        is_known = module.kind in _HEAD_MODULES if position else module.kind == "Transformer"
        if not is_known or inner.is_absolute() or ".." in inner.parts or (not position and inner.parts):
            raise ModelFolderError(
                f"{path} has a {module.kind!r} module at {module.path!r}. An embedding model must be a "
                f"Transformer at the top of its folder, then any of {', '.join(_HEAD_MODULES)} inside it."
            )
    return modules[1:]


def _download_modules(hub_id: str, folder: Path, download: str) -> None:
    """Downloads the files that only sentence-transformers needs, from the revision of `folder`."""
    for name in ("modules.json", *_SETTING_FILES):
        _download_optional(hub_id, folder, name)
    for module in _read_modules(folder):
        if module.kind != "Normalize":
            _download_optional(hub_id, folder, f"{module.path}/config.json")
        if download == "everything" and module.kind in ("Dense", "LayerNorm"):
            for weights in ("model.safetensors", "pytorch_model.bin"):
                if _download_optional(hub_id, folder, f"{module.path}/{weights}"):
                    break
    if download == "everything" and not (folder / "tokenizer.json").exists():
        for name in _VOCABULARY_FILES:
            _download_optional(hub_id, folder, name)


def _download_optional(hub_id: str, folder: Path, name: str) -> bool:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    # The cache also remembers which files a revision lacks, so a second start needs no network.
    if try_to_load_from_cache(hub_id, name, revision=folder.name) is None:
        try:
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                hf_hub_download(hub_id, name, revision=folder.name)
        except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
            reason = explain_hub_error(error)
            raise ModelFolderError(f"{name} of {hub_id} could not be downloaded: {reason}") from error
    return (folder / name).is_file()


@dataclass(frozen=True)
class EmbeddingSpec:
    id: str
    folder: Path
    settings: EmbeddingSettings
    family: str
    dtype: str
    parameters: int  # an upper bound
    max_tokens: int  # per text; the tokenizer may allow fewer
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def batch_tokens(self) -> int:
        """The maximum number of tokens in one forward pass, padding included."""
        return max(self.max_tokens, MIN_BATCH_TOKENS)

    @property
    def weights_bytes(self) -> int:
        return self.parameters * (4 if self.dtype == "float32" else 2)


def read_embedding_spec(
    settings: EmbeddingSettings, download: Literal["everything", "config"]
) -> EmbeddingSpec:
    """Does blocking I/O. With `config`, no weights are fetched, and sentence-transformers may be absent."""
    if download == "everything" and find_spec("sentence_transformers") is None:
        raise ModelFolderError(
            "embedding_model_name needs sentence-transformers, which is gpuloom's `embeddings` extra. "
            "In a clone, run `python3 scripts/install.py --embeddings`, or give pip `CLONE[embeddings]`."
        )
    name, folder = settings.embedding_model_name or "", locate_embedder(settings, download=download)
    if not (settings.embedding_model_dir / name).is_dir():
        _download_modules(name, folder, download)
    path = folder / "config.json"
    config, modules = read_json_object(path), _read_modules(folder)
    size = partial(_read_size, config, path)

    family = str(config.get("model_type"))
    hidden = size("hidden_size", "d_model", "dim", "n_embd")
    heads = size("num_attention_heads", "num_heads", "n_heads", "n_head")
    kv_heads = size("num_key_value_heads", default=heads)
    head_dim = size("head_dim", "d_kv", default=-(-hidden // heads))
    mlp = size("intermediate_size", "d_ff", "hidden_dim", "n_inner", default=4 * hidden)
    positions = size("max_position_embeddings", "n_positions", default=MAX_TEXT_TOKENS)

    matrices = 2 * (heads + kv_heads) * head_dim + (2 if family in _UNGATED else 3) * mlp
    layer = (matrices + 16) * hidden + 2 * mlp  # with norms and biases
    has_rope = any(key.startswith("rope_") for key in config)
    table_rows = size("vocab_size") + (0 if has_rope else positions) + size("type_vocab_size", default=2)
    parameters = size("num_hidden_layers", "num_layers", "n_layers", "n_layer") * layer
    parameters += (table_rows + hidden + 64) * hidden  # includes BERT's pooler and small tensors
    dtype = config.get("dtype") or config.get("torch_dtype")
    return EmbeddingSpec(
        id=PurePosixPath(name).name,
        folder=folder,
        settings=settings,
        family=family,
        dtype=dtype if dtype in ("float16", "bfloat16") else "float32",
        parameters=parameters + sum(_dense_parameters(folder, module) for module in modules),
        max_tokens=min(_configured_max_tokens(folder) or positions, positions, MAX_TEXT_TOKENS),
        hidden_size=hidden,
        intermediate_size=mlp,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
    )


def embedding_fingerprint(folder: Path) -> Fingerprint:
    """Covers the files that sentence-transformers reads."""
    weights = next(weight_file_sets(folder.resolve()), [])
    heads = [f"{module.path}/{name}" for module in _read_modules(folder) for name in _MODULE_FILES]
    others = ("config.json", "modules.json", *_SETTING_FILES, *TOKENIZER_FILES, *_VOCABULARY_FILES)
    return take_fingerprint(folder, [*weights, *heads, *others])


def _read_size(config: Mapping[str, object], path: Path, *keys: str, default: int | None = None) -> int:
    for key in keys:
        if type(value := config.get(key)) is int and value > 0:
            return value
    if default is None:
        raise ModelFolderError(f"{path} gives no {keys[0]}, so it is not a text model that gpuloom can plan.")
    return default


def _dense_parameters(folder: Path, module: _Module) -> int:
    if module.kind != "Dense":
        return 0
    path = folder / module.path / "config.json"
    config = read_json_object(path)
    if not str(activation := config.get("activation_function", "torch.nn.Tanh")).startswith("torch.nn."):
        raise ModelFolderError(f"{path} names {activation!r}, and gpuloom never runs a folder's code.")
    inputs, outputs = (_read_size(config, path, key) for key in ("in_features", "out_features"))
    return 2 * (inputs + 1) * outputs  # Doubled, as they may be float32 beside a 16-bit transformer.


def _configured_max_tokens(folder: Path) -> int | None:
    keys = {"sentence_bert_config.json": "max_seq_length", "tokenizer_config.json": "model_max_length"}
    for name, key in keys.items():
        if type(tokens := read_optional_json(folder / name).get(key)) is int and tokens > 0:
            return tokens
    return None
