"""The parts of a config that a server can do without.

Files that name a draft model, adapters or an embedding model served before those keys had any effect. They
must go on serving where such a part cannot be loaded or does not fit.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import TypeVar

from daemon.config.load import LoadedConfig
from daemon.config.schema import Config
from loaders.errors import GpuloomError
from loaders.settings import ModelSettings

Prepared = TypeVar("Prepared")


def _for_each_model(change: Callable[[ModelSettings], dict[str, object]]) -> Callable[[Config], Config]:
    def changed(config: Config) -> Config:
        first, *others = (each.model_copy(update=change(each)) for each in (config.model, *config.models))
        return config.model_copy(update={"model": first, "models": tuple(others)})

    return changed


# By their keys; those that change no answer come first.
OPTIONAL_PARTS: Mapping[str, Callable[[Config], Config]] = {
    "draft_model_name": _for_each_model(
        lambda model: {"draft_model": model.draft_model.model_copy(update={"draft_model_name": None})}
    ),
    "use_cfg": _for_each_model(lambda model: {"use_cfg": False}),
    "embedding_model_name": lambda config: config.model_copy(
        update={"embeddings": config.embeddings.model_copy(update={"embedding_model_name": None})}
    ),
    "loras": _for_each_model(lambda model: {"lora": model.lora.model_copy(update={"loras": ()})}),
}


async def prepare_without_some(
    loaded: LoadedConfig,
    dispensable: Collection[str],
    error: GpuloomError,
    prepare: Callable[[LoadedConfig], Awaitable[Prepared]],
) -> Prepared:
    """Leaves out as few parts as it can, with a warning that quotes `error`. Raises that if nothing helps."""
    whole = loaded.config.model_dump()
    present = [
        key
        for key, drop in OPTIONAL_PARTS.items()
        if key in dispensable and drop(loaded.config).model_dump() != whole
    ]
    if not (present and loaded.config.served_models):
        raise error

    def without(keys: Collection[str]) -> LoadedConfig:
        config = loaded.config
        for key in keys:
            config = OPTIONAL_PARTS[key](config)
        warning = f"Serving without {' and '.join(keys)}, since with the config as written: {error}"
        return replace(loaded, config=config, warnings=(*loaded.warnings, warning), left_out=frozenset(keys))

    try:
        without_all = await prepare(without(present))
    except GpuloomError:
        raise error from None
    for count in range(1, len(present)):
        for keys in combinations(present, count):
            with suppress(GpuloomError):
                return await prepare(without(keys))
    return without_all
