"""Finds a model's folder or GGUF file: under `model_dir`, or else in the Hugging Face hub's cache."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from loaders.checkpoint.gguf_file import SUMMARY_SUFFIX, is_gguf
from loaders.checkpoint.vision import PREPROCESSOR_FILES
from loaders.checkpoint.weight_files import WEIGHT_FILES, shard_names
from loaders.errors import ModelFolderError
from loaders.files.folder_names import abbreviate, list_model_folders
from loaders.files.gguf_names import (
    choose_model,
    gguf_models,
    holds_only_gguf,
    list_files,
    split_quantization,
)
from loaders.files.model_folder import open_model_file, read_text, unreadable_error
from loaders.models.quantization_config import SIDE_FILES
from loaders.settings.model import DraftSettings, EmbeddingSettings, ModelSettings
from loaders.sources.gguf_hub import cached_gguf, download_gguf, fetch_summaries, fetch_summary
from loaders.sources.repository import Repository

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_CUSTOM_WEIGHT_FILE = re.compile(r"(?!adapter_|consolidated|.*\d-of-\d)[\w.-]+\.safetensors")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
ENCODER_VOCABULARIES = ("vocab.txt", "spiece.model", "sentencepiece.bpe.model")  # of older embedding models
_METADATA_FILES = (
    *("config.json", "generation_config.json", "1_Pooling/config.json", *SIDE_FILES, *PREPROCESSOR_FILES),
    *(*TOKENIZER_FILES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *(f"{name}.index.json" for name in WEIGHT_FILES),
)
_EXAMPLE, _EMBEDDING_EXAMPLE = "HuggingFaceTB/SmolLM2-360M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
_MAX_MESSAGE_CHARACTERS = 500


def locate_model(settings: ModelSettings, *, download: Literal["everything", "config"]) -> Path:
    """Returns a folder or a GGUF file. A hub id is downloaded unless it is already cached."""
    return _locate(settings.model_dir, settings.model_name, "model", download)


def locate_draft(settings: DraftSettings, *, download: Literal["everything", "config"]) -> Path:
    return _locate(settings.draft_model_dir, settings.draft_model_name, "draft_model", download)


def locate_embedder(settings: EmbeddingSettings, *, download: Literal["everything", "config"]) -> Path:
    arguments = settings.embedding_model_dir, settings.embedding_model_name, "embedding_model"
    if is_gguf(folder := _locate(*arguments, "config")):
        raise ModelFolderError(
            f"{settings.embedding_model_name} is a GGUF model, from which gpuloom reads no embedding model "
            "or reranker. Name its Hugging Face repository."
        )
    return folder if download == "config" else _locate(*arguments, download)


def locate_quantizations(settings: ModelSettings) -> dict[str, Path | ModelFolderError]:
    """Returns the GGUF models, by label, of a folder or hub id that has several and no other weights."""
    name = settings.model_name or ""
    if os.path.isdir(folder := settings.model_dir / name):  # noqa: PTH112 - never raises
        files = list_files(folder := _resolve_snapshot(folder, "model"))
        return {label: folder / file for label, file in _several_models(files).items()}
    if not _is_missing_hub_id(settings.model_dir, name, "config") or split_quantization(name)[1]:
        return {}
    if not _several_models((repository := Repository.listed(name)).files):
        return {}
    return {
        label: found if isinstance(found, Path) else _hub_error(f"{name}:{label}", found)
        for label, found in fetch_summaries(repository)
    }


def _several_models(file_names: Sequence[str]) -> dict[str, str]:
    models = gguf_models(file_names)
    return models if len(models) > 1 and holds_only_gguf(file_names) else {}


def _hub_error(name: str, error: Exception) -> ModelFolderError:
    if isinstance(error, ModelFolderError):
        return error
    return ModelFolderError(f"{name} could not be downloaded: {explain_hub_error(error)}")


def missing_hub_ids(settings: ModelSettings) -> list[str]:
    """Returns the hub ids in `settings` of which this machine has no complete copy."""
    draft, parts = settings.draft_model, [(settings.model_dir, settings.model_name)]
    parts += [(draft.draft_model_dir, draft.draft_model_name)] if draft.uses_model else []
    return [name for folder, name in parts if name and _is_missing_hub_id(folder, name, "everything")]


def _is_missing_hub_id(model_dir: Path, name: str, download: str) -> bool:
    source, quantization = split_quantization(name)
    if not _HUB_ID.fullmatch(source) or any(os.path.lexists(model_dir / own) for own in (name, source)):
        return False
    try:
        return _find_cached(source, quantization, download) is None
    except ValueError:  # The hub client refuses some names, which a download reports.
        return True


def _locate(model_dir: Path, name: str | None, key: str, download: str) -> Path:
    """`key` is the prefix of the two settings that errors name, such as draft_model."""
    if not name:
        raise ModelFolderError(f"{key}_name is not set. {describe_models(model_dir, key)}")
    source, quantization = (name, None) if os.path.lexists(model_dir / name) else split_quantization(name)
    folder = model_dir / source
    try:
        is_folder = folder.is_dir()
    except OSError as error:
        raise unreadable_error(folder, error, f"Check {key}_name.") from None
    if is_folder:
        files = list_files(folder := _resolve_snapshot(folder, key))
        if not (quantization or holds_only_gguf(files)):
            return folder
        file = folder / choose_model(source, files, quantization)
        # It may be missing or a broken link, and would then be taken for a folder.
        with open_model_file(file, "Download it again."):
            return file
    if folder.is_symlink() and not folder.exists():
        raise ModelFolderError(f"{folder} is a link to {folder.readlink()}, which does not exist.")
    # A summary is unchecked and names other files by path, so only those that `fetch_summary` wrote are read.
    if is_gguf(folder) and not quantization and folder.suffix != SUMMARY_SUFFIX:
        return folder
    if folder.exists():
        raise ModelFolderError(f"{key}_name is {name}, but {folder} is not a folder.")
    if not _HUB_ID.fullmatch(source):
        example = _EMBEDDING_EXAMPLE if key == "embedding_model" else _EXAMPLE
        kind = "file" if name.lower().endswith(".gguf") else "folder"
        raise ModelFolderError(
            f"There is no model {kind} {model_dir / name}. {describe_models(model_dir, key)} "
            f"Set {key}_name to a {kind} there, or to a hub id such as {example}."
        )
    try:
        return _find_cached(source, quantization, download) or _download(source, quantization, key, download)
    except ModelFolderError:
        raise
    except Exception as error:  # the hub client passes on the errors of whichever HTTP library it uses
        raise ModelFolderError(
            f"There is no model folder {folder}, and {_hub_error(name, error)} "
            f"{describe_models(model_dir, key)}"
        ) from error


def _resolve_snapshot(folder: Path, key: str) -> Path:
    """Resolves a models--org--name folder of the hub cache to its current snapshot."""
    if (folder / "config.json").exists() or not (folder / "snapshots").is_dir():
        return folder
    snapshots = {path.name: path for path in sorted(folder.glob("snapshots/*")) if path.is_dir()}
    reference = folder / "refs" / "main"
    if reference.exists() and (current := snapshots.get(read_text(reference).strip())):
        return current
    if len(snapshots) != 1:
        raise ModelFolderError(
            f"{folder} has {len(snapshots)} snapshots, and refs/main names none of them. "
            f"Set {key}_name to a folder in {folder / 'snapshots'}, or download the model again."
        )
    return next(iter(snapshots.values()))


def _find_cached(hub_id: str, quantization: str | None, download: str) -> Path | None:
    """A complete copy is used as it is, so that a restart needs no network and never changes the weights."""
    from huggingface_hub import try_to_load_from_cache

    if (file := cached_gguf(hub_id, quantization)) or quantization:
        return file
    config = try_to_load_from_cache(hub_id, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_tokenizer = any((folder / name).is_file() for name in (*TOKENIZER_FILES, *ENCODER_VOCABULARIES))
    if holds_only_gguf(present := list_files(folder)):
        return None  # Such a repository's config.json does not describe its weights.
    has_weights = any(_has_files(folder, names) for names in _weight_candidates(folder, present))
    return folder if download == "config" or (has_tokenizer and has_weights) else None


def _download(hub_id: str, quantization: str | None, key: str, download: str) -> Path:
    from huggingface_hub import snapshot_download

    repository = Repository.listed(hub_id)
    if quantization or holds_only_gguf(repository.files):
        return (fetch_summary if download == "config" else download_gguf)(repository, quantization)
    repository.refuse_by_file_names()
    folder = repository.fetch_config()
    if download == "config":
        return folder
    if key != "embedding_model":
        require_tokenizer(repository)
    folder = Path(snapshot_download(hub_id, allow_patterns=list(_METADATA_FILES)))
    # Repositories often hold the same weights several times over, so the files are asked for by name.
    for names in _weight_candidates(folder, repository.files):
        if repository.files and not set(names) <= set(repository.files):
            continue
        folder = Path(snapshot_download(hub_id, allow_patterns=names))
        if _has_files(folder, names):
            return folder
    raise ModelFolderError(f"{hub_id} has no complete set of weights ({' or '.join(WEIGHT_FILES)}).")


def require_tokenizer(repository: Repository) -> None:
    if repository.files and not any(name in repository.files for name in TOKENIZER_FILES):
        raise ModelFolderError(
            f"{repository.id} has neither {' nor '.join(TOKENIZER_FILES)}. Use a version that has one, or "
            "copy one into the folder that `gpuloom download` makes."
        )


def _weight_candidates(folder: Path, file_names: Sequence[str]) -> list[list[str]]:
    """Returns sets of weight files, best first. A single safetensors file may have any name."""
    choices = [shard_names(folder, name) for name in WEIGHT_FILES]
    custom = [name for name in file_names if _CUSTOM_WEIGHT_FILE.fullmatch(name)]
    return [*choices, custom] if len(custom) == 1 else choices


def _has_files(folder: Path, names: list[str]) -> bool:
    return all((folder / name).is_file() for name in names)


def explain_hub_error(error: Exception, token: str | None = None) -> str:
    """Returns a clause to follow "could not be downloaded:". It never contains `token`."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Accept its licence on the hub, and give a token, such as by HF_TOKEN."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no such repository. If it is private, give a token, such as by HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision."
    if isinstance(error, errors.LocalEntryNotFoundError):
        return "the hub cannot be reached or refused it, and there is no copy here."
    if isinstance(error, errors.EntryNotFoundError) and "/config.json" in str(error):
        return "it has no config.json, so it is not a Hugging Face model folder."
    message = str(error).replace(token, "<token>") if token else str(error)
    return " ".join(message.split())[:_MAX_MESSAGE_CHARACTERS].rstrip(".") + "."


def describe_models(model_dir: Path, key: str = "model") -> str:
    names = list_model_folders(model_dir)
    if not names:
        return f"{key}_dir ({model_dir}) {'holds no model' if model_dir.is_dir() else 'does not exist'}."
    return f"{key}_dir ({model_dir}) holds: {abbreviate(names)}."
