"""A configured model once its folders have been found and their config files read."""

from pathlib import Path

import msgspec

from loaders.models.spec import ModelSpec
from loaders.settings.model import ModelSettings


class ResolvedModel(msgspec.Struct, frozen=True):
    """This is all that the planner needs to know of a model, so it takes no weights and no tokenizer."""

    settings: ModelSettings  # with the folder's own tabby_config.yml applied
    spec: ModelSpec  # with its LoRA adapters and draft model, but before the settings' overrides
    folder: Path  # or a GGUF file, like the next
    draft_folder: Path | None = None
    warnings: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return self.settings.served_id

    @property
    def key(self) -> str:
        return self.id
