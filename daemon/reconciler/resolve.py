"""Reads a model's folders: first as much as a plan needs, then the rest. All of it blocks."""

import asyncio
import dataclasses
import filecmp
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from backends.serving.launch_spec import ModelFiles
from daemon.config.load import LoadedConfig
from daemon.config.model_overrides import apply_tabby_config, tabby_config_folder
from daemon.config.schema import Config
from daemon.config.task_keys import settings_for_task
from daemon.reconciler.desired_state import DesiredState
from daemon.reconciler.optional_parts import optional_parts, prepare_without_some
from loaders.checkpoint import Checkpoint, find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.checkpoint.gguf_file import is_gguf, open_gguf
from loaders.checkpoint.lora_folder import read_loras
from loaders.errors import GpuloomError
from loaders.files.gguf_names import resolve_links
from loaders.models.quantization_config import SIDE_FILES
from loaders.planner.request import AnyModel
from loaders.settings.model import EMBEDDING_KEY, ModelSettings, Task
from loaders.sources.encoder import EncoderSpec, is_encoder, read_encoder_spec
from loaders.sources.fingerprint import Fingerprint, take_fingerprint
from loaders.sources.hub import TOKENIZER_FILES, locate_draft, locate_model
from loaders.sources.resolved import ResolvedModel
from loaders.tokenization.draft_vocabulary import check_same_vocabulary
from loaders.tokenization.gguf_vocabulary import GgufVocabulary
from loaders.tokenization.model_text import load_model_text, load_tokenizer
from loaders.tokenization.tokenizer_config import read_tokenizer_config


class ResolvedConfig(NamedTuple):
    models: list[ResolvedModel]
    encoders: list[EncoderSpec]
    warnings: tuple[str, ...]  # beyond the config's own


def read_task(key: str, settings: ModelSettings) -> Task:
    if key == EMBEDDING_KEY or is_encoder(settings):
        return read_encoder_spec(key, settings, "config").task
    return "generate"


def resolve_any(
    key: str, settings: ModelSettings, config: Config, download: Literal["everything", "config"]
) -> AnyModel:
    """The folder decides the task, except that the `embeddings:` section always holds an encoder."""
    if key == EMBEDDING_KEY:
        return read_encoder_spec(key, settings, download)
    if not is_encoder(settings):
        return resolve_model(settings, download)
    settings, _, notes = settings_for_task(settings, "embed", config)
    return read_encoder_spec(key, settings, download, notes)


def resolve_model(settings: ModelSettings, download: Literal["everything", "config"]) -> ResolvedModel:
    """Links are followed here once, so that repointing one later changes nothing until a reload."""
    return resolve_located(settings, locate_model(settings, download=download), download)


def resolve_located(
    settings: ModelSettings, found: Path, download: Literal["everything", "config"]
) -> ResolvedModel:
    folder = resolve_links(found)
    settings, warnings = apply_tabby_config(
        settings, tabby_config_folder(settings, found) if is_gguf(folder) else folder
    )
    drafting = settings.draft_model
    draft_folder = resolve_links(locate_draft(drafting, download=download)) if drafting.uses_model else None
    # Downloads come first, so that no time passes between reading the configs and taking the fingerprints.
    spec = read_model_spec(folder, with_mtp=drafting.draft_mode == "mtp")
    if drafting.draft_mode == "mtp" and not spec.mtp:
        warning = f"Serving {settings.served_id} without draft_mode: mtp, as it has no MTP head."
        warnings = (*warnings, f"{warning} Set draft_mode: ngram, or name a draft model.")
    adapters = read_loras(settings.lora, spec)
    draft = read_model_spec(draft_folder) if draft_folder else None
    for path in filter(is_gguf, filter(None, (folder, draft_folder))):
        GgufVocabulary(open_gguf(path))  # This refuses an unknown tokenizer before any download.
    return ResolvedModel(settings, replace(spec, loras=adapters, draft=draft), folder, draft_folder, warnings)


def read_model_files(
    model: ResolvedModel, desired: DesiredState, earlier: ModelFiles | None = None
) -> ModelFiles:
    """`earlier` is what the running version read. Its tokenizer is reused if nothing of it has changed."""
    folder, draft_folder, settings = model.folder, model.draft_folder, model.settings
    checkpoint = find_checkpoint(folder, model.spec)
    fingerprints, draft_checkpoint = [_fingerprint(folder, checkpoint)], None
    if draft_folder and model.spec.draft:
        draft_checkpoint = find_checkpoint(draft_folder, model.spec.draft)
        fingerprints.append(_fingerprint(draft_folder, draft_checkpoint))
    config = read_tokenizer_config(folder).model_copy(update={"chat_template": {}})
    # Reading a tokenizer holds the GIL for a good part of a second, which pauses every stream.
    if earlier and (earlier.fingerprints[0], earlier.tokenizer_config) != (fingerprints[0], config):
        earlier = None
    if switched_to := desired.templates.get(model.id):
        settings = settings.model_copy(update={"prompt_template": switched_to})
    templates = desired.loaded.folder / "templates"
    tokenizer = earlier.text.tokenizer if earlier else None
    text = load_model_text(folder, settings, templates, tokenizer, family=model.spec.family)
    if model.id in desired.templates and switched_to is None:
        text = dataclasses.replace(text, template=None)
    was_compared = earlier and list(earlier.fingerprints) == fingerprints
    if draft_folder and not was_compared and not _same_tokenizer_file(folder, draft_folder):
        draft_tokenizer = load_tokenizer(draft_folder, read_tokenizer_config(draft_folder))
        check_same_vocabulary(text.tokenizer, draft_tokenizer, draft_folder)
    return ModelFiles(tuple(fingerprints), checkpoint, text, config, draft_checkpoint)


def resolve_config(loaded: LoadedConfig) -> ResolvedConfig:
    """Resolves every model of a config, and skips the optional parts that start-up would skip."""

    async def resolve(loaded: LoadedConfig) -> ResolvedConfig:
        desired = DesiredState.at_start(loaded)
        resolved = [resolve_any(key, own, loaded.config, "config") for key, own in desired.all_models.items()]
        models = [model for model in resolved if isinstance(model, ResolvedModel)]
        encoders = [model for model in resolved if isinstance(model, EncoderSpec)]
        warnings = desired.with_tasks({encoder.key: encoder.task for encoder in encoders}).warnings
        return ResolvedConfig(
            models, encoders, (*warnings, *(own for model in models for own in model.warnings))
        )

    loaded = dataclasses.replace(loaded, warnings=())
    try:
        return asyncio.run(resolve(loaded))
    except GpuloomError:
        if not (parts := optional_parts(loaded.config)):
            raise
    return asyncio.run(prepare_without_some(loaded, parts, resolve))


def _same_tokenizer_file(folder: Path, other: Path) -> bool:
    same, _, _ = filecmp.cmpfiles(folder, other, ["tokenizer.json"], shallow=False)
    return bool(same)


def _fingerprint(folder: Path, checkpoint: Checkpoint) -> Fingerprint:
    if is_gguf(folder):
        return take_fingerprint(folder, [part.path for part in open_gguf(folder).parts])
    return take_fingerprint(
        folder, {*TOKENIZER_FILES, *SIDE_FILES, *(tensor.values.path for tensor in checkpoint.values())}
    )
