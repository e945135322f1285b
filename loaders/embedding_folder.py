"""Finds a sentence-transformers folder, and reads which modules it is made of."""

import contextlib
import json
from pathlib import Path, PurePosixPath
from typing import Literal

import msgspec

from loaders.errors import ModelFolderError
from loaders.hub import explain_hub_error, locate_embedder
from loaders.settings import EmbeddingSettings
from loaders.text.files import read_text

_LIBRARY = "sentence_transformers."
_LATER_MODULES = ("Pooling", "Dense", "LayerNorm", "Normalize")
_SETTING_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json", "tokenizer_config.json")
_VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "sentencepiece.bpe.model")


class Module(msgspec.Struct, frozen=True):
    """An entry of modules.json."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


def locate_embedding_model(settings: EmbeddingSettings, download: Literal["everything", "config"]) -> Path:
    name = settings.embedding_model_name or ""
    folder = locate_embedder(settings, download=download)
    if not (settings.embedding_model_dir / name).is_dir():
        _download_modules(name, folder, download)
    return folder


def read_modules(folder: Path) -> list[Module]:
    """Those that follow the transformer. A folder that lists none is pooled in the library's default way."""
    path = folder / "modules.json"
    if not path.exists() and not path.is_symlink():
        return []
    try:
        modules = msgspec.convert(json.loads(read_text(path)), list[Module])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ModelFolderError(f"{path} is not a list of modules: {error}. Download it again.") from None
    for place, module in enumerate(modules):
        if not module.type.startswith(_LIBRARY):
            raise ModelFolderError(f"{path} names {module.type!r}, and gpuloom never runs a folder's code.")
        inner = PurePosixPath(module.path)
        is_known = module.kind in _LATER_MODULES if place else module.kind == "Transformer"
        if not is_known or inner.is_absolute() or ".." in inner.parts or (not place and inner.parts):
            raise ModelFolderError(
                f"{path} has a {module.kind!r} module at {module.path!r}. An embedding model must be a "
                f"Transformer at the top of its folder, then any of {', '.join(_LATER_MODULES)} inside it."
            )
    return modules[1:]


def _download_modules(hub_id: str, folder: Path, download: str) -> None:
    """What a language model has no use for, from the revision that the rest came from."""
    for name in ("modules.json", *_SETTING_FILES):
        _download_if_there(hub_id, folder, name)
    for module in read_modules(folder):
        if module.kind != "Normalize":
            _download_if_there(hub_id, folder, f"{module.path}/config.json")
        if download == "everything" and module.kind in ("Dense", "LayerNorm"):
            for weights in ("model.safetensors", "pytorch_model.bin"):
                if _download_if_there(hub_id, folder, f"{module.path}/{weights}"):
                    break
    if download == "everything" and not (folder / "tokenizer.json").exists():
        for name in _VOCABULARY_FILES:
            _download_if_there(hub_id, folder, name)


def _download_if_there(hub_id: str, folder: Path, name: str) -> bool:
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
