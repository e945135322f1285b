"""Reads a model's folders: first as much as a plan needs, then the rest. All of it blocks."""

import asyncio
import dataclasses
import filecmp
from importlib.util import find_spec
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
from loaders.checkpoint.lora_folder import read_loras
from loaders.errors import GpuloomError, ModelFolderError
from loaders.files.gguf_names import resolve_links
from loaders.models.spec import ModelSpec
from loaders.models.vision import Vision
from loaders.planner.request import AnyModel
from loaders.settings.model import DEFAULT_IMAGE_TOKENS, EMBEDDING_KEY, ModelSettings, Task
from loaders.sources.encoder import EncoderSpec, is_encoder, read_encoder_spec
from loaders.sources.hub import locate_draft, locate_model
from loaders.sources.model_source import open_source
from loaders.sources.resolved import ResolvedModel
from loaders.tokenization.draft_vocabulary import check_same_vocabulary
from loaders.tokenization.model_text import load_model_text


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
        settings, folder if folder.is_dir() else tabby_config_folder(settings, found)
    )
    drafting = settings.draft_model
    draft_folder = resolve_links(locate_draft(drafting, download=download)) if drafting.uses_model else None
    # Downloads come first, so that no time passes between reading the configs and taking the fingerprints.
    spec = open_source(folder).read_spec(with_mtp=drafting.draft_mode == "mtp")
    if drafting.draft_mode == "mtp" and not spec.mtp:
        warning = f"Serving {settings.served_id} without draft_mode: mtp, as it has no MTP head."
        warnings = (*warnings, f"{warning} Set draft_mode: ngram, or name a draft model.")
    if settings.vision:
        try:
            spec = replace(spec, vision=_read_vision(folder, spec, settings))
        except ModelFolderError as error:
            warnings = (*warnings, f"Serving {settings.served_id} without vision: {error}.")
    adapters = read_loras(settings.lora, spec)
    draft = open_source(draft_folder).read_spec() if draft_folder else None
    return ResolvedModel(settings, replace(spec, loras=adapters, draft=draft), folder, draft_folder, warnings)


def _read_vision(folder: Path, spec: ModelSpec, settings: ModelSettings) -> Vision:
    vision = open_source(folder).read_vision(spec)
    if not find_spec("transformers"):
        raise ModelFolderError(
            "it needs transformers, which is gpuloom's `vision` extra. In a clone, run "
            "`python3 scripts/install.py`, or give pip `CLONE[vision]`"
        )
    return vision.with_max_tokens(settings.max_image_tokens or DEFAULT_IMAGE_TOKENS)


def read_model_files(
    model: ResolvedModel, desired: DesiredState, earlier: ModelFiles | None = None
) -> ModelFiles:
    """`earlier` is what the running version read. Its tokenizer is reused if nothing of it has changed."""
    source, settings = open_source(model.folder), model.settings
    draft = open_source(model.draft_folder) if model.draft_folder else None
    checkpoint = source.find_checkpoint(model.spec)
    fingerprints, draft_checkpoint = [source.fingerprint(checkpoint)], None
    if draft and model.spec.draft:
        draft_checkpoint = draft.find_checkpoint(model.spec.draft)
        fingerprints.append(draft.fingerprint(draft_checkpoint))
    config = source.read_tokenizer_config().model_copy(update={"chat_template": {}})
    # Reading a tokenizer holds the GIL for a good part of a second, which pauses every stream.
    if earlier and (earlier.fingerprints[0], earlier.tokenizer_config) != (fingerprints[0], config):
        earlier = None
    if switched_to := desired.templates.get(model.id):
        settings = settings.model_copy(update={"prompt_template": switched_to})
    templates = desired.loaded.folder / "templates"
    tokenizer = earlier.text.tokenizer if earlier else None
    text = load_model_text(source, settings, templates, tokenizer, family=model.spec.family)
    if model.id in desired.templates and switched_to is None:
        text = dataclasses.replace(text, template=None)
    was_compared = earlier and list(earlier.fingerprints) == fingerprints
    if draft and not was_compared and not _same_tokenizer_file(source.path, draft.path):
        check_same_vocabulary(text.tokenizer, draft.load_tokenizer(draft.read_tokenizer_config()), draft.path)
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
