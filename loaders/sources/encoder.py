"""Recognizes the folder of an embedding model or a reranker, and reads its task, sizes and prompts."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Literal

import msgspec

from loaders.checkpoint.weight_files import WEIGHT_FILES, weight_file_sets
from loaders.errors import ModelFolderError
from loaders.files.folder_names import is_model_folder, safe_relative_path
from loaders.files.model_folder import read_json_object, read_optional_json, read_text
from loaders.models.families import FAMILIES
from loaders.settings.model import EmbeddingSettings, ModelSettings, Task
from loaders.sources.fingerprint import Fingerprint, take_fingerprint
from loaders.sources.hub import (
    ENCODER_VOCABULARIES,
    TOKENIZER_FILES,
    explain_hub_error,
    locate_embedder,
    locate_model,
)
from loaders.sources.repository import Repository

_LIBRARY = "sentence_transformers."
_HEAD_MODULES = ("Pooling", "Dense", "LayerNorm", "Normalize")
_MODEL_FILE = "config_sentence_transformers.json"
_SETTING_FILES = ("sentence_bert_config.json", _MODEL_FILE, "tokenizer_config.json")
_VOCABULARY_FILES = (*ENCODER_VOCABULARIES, "vocab.json", "merges.txt")
_MODULE_FILES = ("config.json", *WEIGHT_FILES)
MAX_TEXT_TOKENS = 8192  # Attention masks grow with the square of this.
MIN_TEXT_TOKENS = 16  # A tokenizer truncates only if it has room for its special tokens.
MIN_BATCH_TOKENS = 4096
# Any other family is assumed to have a gated MLP, which is larger.
_UNGATED = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")
_ENCODER_FAMILIES = (*_UNGATED, "albert", "deberta", "deberta-v2", "electra", "modernbert")
# The e5 models were trained with these prompts, but only their model cards say so.
_E5_NAME = re.compile(r"(?<![a-z0-9])e5[-_](small|base|large)(?![-_]instruct)", re.IGNORECASE)
_E5_PROMPTS = {"query": "query: ", "passage": "passage: ", "document": "passage: "}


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
                f"{path} has a {module.kind!r} module at {module.path!r}. An encoder must be a "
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
            # The hub client takes a mirror's plain 404 for an outage, so the list of files decides.
            files = Repository.listed(hub_id, folder.name).files
            if not files or name in files:
                reason = explain_hub_error(error)
                raise ModelFolderError(f"{name} of {hub_id} could not be downloaded: {reason}") from error
            _record_as_missing(folder, name)
    return (folder / name).is_file()


def _record_as_missing(snapshot: Path, name: str) -> None:
    """Leaves the empty file by which the hub's cache remembers that a revision lacks `name`."""
    marker = snapshot.parents[1] / ".no_exist" / snapshot.name / name
    with contextlib.suppress(OSError):  # The cache may be read-only.
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


@dataclass(frozen=True)
class EncoderSpec:
    """Two specs are equal if the same worker serves both."""

    key: str  # its id, or EMBEDDING_KEY
    task: Task
    id: str
    folder: Path
    settings: ModelSettings = field(compare=False)
    family: str
    dtype: str
    parameters: int  # an upper bound
    max_tokens: int  # per text, or per pair of query and document; the tokenizer may allow fewer
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    prompts: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = field(default=(), compare=False)

    @property
    def batch_tokens(self) -> int:
        """The maximum number of tokens in one forward pass, padding included."""
        return max(self.max_tokens, MIN_BATCH_TOKENS)

    @property
    def weights_bytes(self) -> int:
        return self.parameters * (4 if self.dtype == "float32" else 2)


def is_encoder(settings: ModelSettings) -> bool:
    """Blocks, and may fetch a hub model's JSON files."""
    name, folder = settings.model_name or "", locate_model(settings, download="config")
    return is_encoder_folder(folder, None if (settings.model_dir / name).is_dir() else name)


def is_encoder_folder(folder: Path, hub_id: str | None = None) -> bool:
    """A decoder that was trained for embeddings does not count: it is pooled as a language model."""
    try:
        config = read_json_object(folder / "config.json")
    except ModelFolderError:
        return False  # Loading it as a language model names the fault.
    family, labels = str(config.get("model_type")), _count_labels(config)
    sees_ahead = config.get("is_causal") is False or config.get("use_bidirectional_attention") in (
        True,
        "all",
    )
    if "text_config" in config or (family in FAMILIES and not sees_ahead):
        return labels == 1
    is_bare = family in _ENCODER_FAMILIES and any(name.endswith("Model") for name in _class_names(config))
    if labels is not None or is_bare:
        return True
    if hub_id:
        with contextlib.suppress(ModelFolderError):
            _download_optional(hub_id, folder, "modules.json")
    return (folder / "modules.json").is_file()


def find_on_disk(name: str, model_dirs: Iterable[Path], in_hub_cache: bool) -> Path | None:
    """Returns the folder of the embedding model or reranker that a client names. It never downloads."""
    from huggingface_hub import try_to_load_from_cache

    if (inside := safe_relative_path(name)) is None:
        return None
    folders = [model_dir / inside for model_dir in model_dirs]
    with contextlib.suppress(ValueError, OSError):  # The hub client refuses most names.
        if (
            in_hub_cache
            and "/" in name
            and isinstance(path := try_to_load_from_cache(name, "config.json"), str)
        ):
            folders.append(Path(path).parent)
    models = filter(is_model_folder, folders)
    return next((own for own in models if (own / "modules.json").is_file() or is_encoder_folder(own)), None)


def read_encoder_spec(
    key: str, settings: ModelSettings, download: Literal["everything", "config"], notes: tuple[str, ...] = ()
) -> EncoderSpec:
    """Does blocking I/O. With `config`, no weights are fetched, and sentence-transformers may be absent."""
    if download == "everything" and find_spec("sentence_transformers") is None:
        raise ModelFolderError(
            f"{settings.served_id} needs sentence-transformers, which is gpuloom's `embeddings` extra. "
            "In a clone, run `python3 scripts/install.py --embeddings`, or give pip `CLONE[embeddings]`."
        )
    name = settings.model_name or ""
    location = EmbeddingSettings.model_construct(
        embedding_model_dir=settings.model_dir, embedding_model_name=name
    )
    folder = locate_embedder(location, download=download)
    if not (settings.model_dir / name).is_dir():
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
    has_rope = any(option.startswith("rope_") for option in config)
    table_rows = size("vocab_size") + (0 if has_rope else positions) + size("type_vocab_size", default=2)
    parameters = size("num_hidden_layers", "num_layers", "n_layers", "n_layer") * layer
    parameters += (table_rows + hidden + 64) * hidden  # includes BERT's pooler and small tensors
    dtype = config.get("dtype") or config.get("torch_dtype") if settings.dtype == "auto" else settings.dtype
    max_tokens = min(_configured_max_tokens(folder) or positions, positions, MAX_TEXT_TOKENS)
    if settings.max_seq_len and settings.max_seq_len > max_tokens:
        notes = (*notes, f"max_seq_len is lowered to {max_tokens:,}, which is the most that it reads.")
    return EncoderSpec(
        key=key,
        task=_read_task(folder, config, modules),
        id=settings.served_id,
        folder=folder,
        settings=settings,
        family=family,
        dtype=dtype if dtype in ("float16", "bfloat16") else "float32",
        parameters=parameters + sum(_dense_parameters(folder, module) for module in modules),
        max_tokens=min(max_tokens, max(settings.max_seq_len or max_tokens, MIN_TEXT_TOKENS)),
        hidden_size=hidden,
        intermediate_size=mlp,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        prompts=read_prompts(folder, name),
        notes=notes,
    )


def read_prompts(folder: Path, model_name: str) -> dict[str, str]:
    """Returns, by name, the texts that an embedding model expects before a query, a document and so on."""
    stated = read_optional_json(folder / _MODEL_FILE).get("prompts")
    pairs = stated.items() if isinstance(stated, dict) else ()
    prompts = {name: text for name, text in pairs if isinstance(text, str)}
    # The hub's cache has the repository's name two folders above a snapshot.
    real = folder.resolve()
    names = (
        PurePosixPath(model_name).name,
        (real.parents[1] if real.parent.name == "snapshots" else real).name,
    )
    if not any(prompts.values()) and any(map(_E5_NAME.search, names)):
        return prompts | _E5_PROMPTS
    return prompts


def encoder_fingerprint(folder: Path) -> Fingerprint:
    """Covers the files that sentence-transformers reads."""
    weights = next(weight_file_sets(folder.resolve()), [])
    heads = [f"{module.path}/{name}" for module in _read_modules(folder) for name in _MODULE_FILES]
    others = ("config.json", "modules.json", *_SETTING_FILES, *TOKENIZER_FILES, *_VOCABULARY_FILES)
    return take_fingerprint(folder, [*weights, *heads, *others])


def _count_labels(config: Mapping[str, object]) -> int | None:
    """Returns None for a model that is no sequence classifier."""
    if not any(name.endswith("ForSequenceClassification") for name in _class_names(config)):
        return None
    labels, count = config.get("id2label"), config.get("num_labels")
    return len(labels) if isinstance(labels, dict) else count if type(count) is int else 2


def _class_names(config: Mapping[str, object]) -> list[str]:
    names = config.get("architectures")
    return list(map(str, names)) if isinstance(names, list) else []


def _read_task(folder: Path, config: Mapping[str, object], modules: list[_Module]) -> Task:
    saved = read_optional_json(folder / _MODEL_FILE)
    labels = None if modules else _count_labels(config)
    if labels is None and saved.get("model_type") != "CrossEncoder":
        return "embed"
    if labels not in (None, 1):
        raise ModelFolderError(
            f"{folder} is a classifier with {labels} labels. It is no embedding model, and a reranker must "
            "give one score."
        )
    nested = config.get("sentence_transformers")
    _check_activation(saved.get("activation_fn"), folder / _MODEL_FILE)
    _check_activation(config.get("sbert_ce_default_activation_function"), folder / "config.json")
    _check_activation(
        nested.get("activation_fn") if isinstance(nested, dict) else None, folder / "config.json"
    )
    return "rerank"


def _check_activation(name: object, path: Path) -> None:
    if name is not None and not str(name).startswith("torch.nn."):
        raise ModelFolderError(f"{path} names {name!r}, and gpuloom never runs a folder's code.")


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
    _check_activation(config.get("activation_function"), path)
    inputs, outputs = (_read_size(config, path, key) for key in ("in_features", "out_features"))
    return 2 * (inputs + 1) * outputs  # Doubled, as they may be float32 beside a 16-bit transformer.


def _configured_max_tokens(folder: Path) -> int | None:
    keys = {"sentence_bert_config.json": "max_seq_length", "tokenizer_config.json": "model_max_length"}
    for name, key in keys.items():
        if type(tokens := read_optional_json(folder / name).get(key)) is int and tokens > 0:
            return tokens
    return None
