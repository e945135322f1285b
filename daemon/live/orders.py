"""Checks what an admin names as adapters or as the embedding model. Reading blocks."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from backends.errors import RefusedChangeError
from daemon.live.outline import read_outline
from daemon.live.wishes import Wishes, with_loras
from loaders.checkpoint.adapter_folder import locate_adapter, read_adapter
from loaders.checkpoint.adapter_values import require_finite_values
from loaders.errors import GpuloomError
from loaders.folder_names import confine, is_model_folder, list_model_folders
from loaders.settings import EmbeddingSettings, LoraChoice


def judge_adapters(wishes: Wishes, model_id: str, choices: Sequence[LoraChoice]) -> dict[str, str]:
    """By name, why those that cannot be loaded cannot."""
    outline = read_outline(with_loras(wishes.settings_of(model_id), ()), "config")
    reasons = {}
    for choice in choices:
        try:
            wishes.with_adapters(model_id, [choice])
            folder = locate_adapter(outline.settings.lora.lora_dir, choice.name)
            require_finite_values(read_adapter(folder, choice, outline.architecture))
        except GpuloomError as error:
            reasons[choice.name] = str(error)
    return reasons


def choose_embedding(configured: EmbeddingSettings, name: str, device: str | None) -> EmbeddingSettings:
    """Only the config may name a path or a hub id."""
    own_name, folder = configured.embedding_model_name, configured.embedding_model_dir
    inside = confine(name)
    if own_name and name in (own_name, PurePosixPath(own_name).name):
        name = own_name
    elif inside and is_model_folder(folder / inside):
        name = inside
    else:
        known = ", ".join(list_model_folders(folder)) or "none"
        raise RefusedChangeError(
            f"embedding_model_name {name[:200]!r} is not a model folder inside embedding_model_dir, "
            f"which has: {known}."
        )
    changes = {"embedding_model_name": name, "embeddings_device": device or configured.embeddings_device}
    return configured.model_copy(update=changes)
