"""The older names of `resolve`, which the commands still use."""

from daemon.config.load import LoadedConfig
from daemon.live.outline import Outline, as_outline
from daemon.live.resolve import resolve_config
from loaders.embedding_model import EmbeddingModel


def outline_config(loaded: LoadedConfig) -> tuple[list[Outline], EmbeddingModel | None, tuple[str, ...]]:
    models, embedding, warnings = resolve_config(loaded)
    return [as_outline(model) for model in models], embedding, warnings
