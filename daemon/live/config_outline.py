"""As much of a whole config as it takes to plan, less the parts that start-up could not read either."""

import asyncio
from dataclasses import replace
from typing import NamedTuple

from daemon.config.load import LoadedConfig
from daemon.live.optional_parts import optional_parts, prepare_without_some
from daemon.live.outline import Outline, read_outline
from loaders.embedding_model import EmbeddingModel, read_embedding_model
from loaders.errors import GpuloomError


class ConfigOutline(NamedTuple):
    models: list[Outline]
    embedding: EmbeddingModel | None
    warnings: tuple[str, ...]  # beyond the config's own


def outline_config(loaded: LoadedConfig) -> ConfigOutline:
    loaded = replace(loaded, warnings=())
    try:
        return asyncio.run(_read(loaded))
    except GpuloomError:
        if not (parts := optional_parts(loaded.config)):
            raise
    return asyncio.run(prepare_without_some(loaded, parts, _read))


async def _read(loaded: LoadedConfig) -> ConfigOutline:
    models = [read_outline(settings, "config") for settings in loaded.config.served_models]
    embeddings = loaded.config.embeddings
    embedding = read_embedding_model(embeddings, "config") if embeddings.embedding_model_name else None
    warnings = (*loaded.warnings, *(warning for model in models for warning in model.warnings))
    return ConfigOutline(models, embedding, warnings)
