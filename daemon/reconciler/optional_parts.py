"""The parts of a config that a server can do without.

Earlier releases ignored the keys for a draft model, LoRA adapters and an embedding model. A config that has
them must still serve if such a part cannot be loaded or does not fit.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from daemon.config.load import LoadedConfig
from daemon.config.models import value_of, with_values
from daemon.config.schema import Config
from loaders.errors import GpuloomError
from loaders.settings.model import ModelSettings

Prepared = TypeVar("Prepared")

# Each key with the value that switches it off. If not all of them fit, the earlier ones get memory first.
_KEYS: Mapping[str, object] = {
    "loras": (),
    "embedding_model_name": None,
    "use_cfg": False,
    "draft_model_name": None,
}


class Part(NamedTuple):
    key: str
    model_id: str | None  # None for the embedding model


def optional_parts(config: Config) -> list[Part]:
    parts: list[Part] = []
    for key in _KEYS:
        if key != "embedding_model_name":
            parts += [Part(key, model.served_id) for model in config.served_models if value_of(model, key)]
        elif config.embeddings.embedding_model_name and config.served_models:
            parts.append(Part(key, None))
    return parts


def skippable_parts(edited: Config, in_force: LoadedConfig) -> list[Part]:
    """A reload may skip the keys that are skipped now, but never takes a part from a model that has it."""
    kept = optional_parts(in_force.config)
    return [part for part in optional_parts(edited) if part.key in in_force.skipped_keys and part not in kept]


async def prepare_without_some(
    loaded: LoadedConfig, skippable: Sequence[Part], prepare: Callable[[LoadedConfig], Awaitable[Prepared]]
) -> Prepared:
    """Skips only the parts that `prepare` refuses, each with a warning that quotes its own error."""
    reasons = dict.fromkeys(skippable, "")
    await prepare(_without(loaded, reasons))
    for part in skippable:
        del reasons[part]
        try:
            await prepare(_without(loaded, reasons))
        except GpuloomError as error:
            reasons[part] = str(error)
    return await prepare(_without(loaded, reasons))


def _without(loaded: LoadedConfig, reasons: Mapping[Part, str]) -> LoadedConfig:
    def reduced(model: ModelSettings) -> ModelSettings:
        return with_values(model, {key: _KEYS[key] for key, owner in reasons if owner == model.served_id})

    config = loaded.config
    changes: dict[str, object] = {
        "model": reduced(config.model) if config.model.model_name else config.model,
        "models": tuple(map(reduced, config.models)),
        "embeddings": config.embeddings.model_copy(
            update={key: _KEYS[key] for key, owner in reasons if owner is None}
        ),
    }
    warnings = (
        f"Serving {f'{owner} ' if owner else ''}without {key}: {reason}"
        for (key, owner), reason in reasons.items()
    )
    return replace(
        loaded,
        config=config.model_copy(update=changes),
        warnings=(*loaded.warnings, *warnings),
        skipped_keys=frozenset(part.key for part in reasons),
    )
