"""The older names of `resolve`, which the commands still use."""

from typing import NamedTuple

from daemon.live.outline import Outline, as_outline
from daemon.live.resolve import read_model_files, resolve_model
from daemon.live.wishes import Wishes
from loaders.checkpoint import Checkpoint


class _Files(NamedTuple):
    outline: Outline
    draft_checkpoint: Checkpoint | None


def read_files(desired: Wishes, model_id: str, earlier: None) -> _Files:
    model = resolve_model(desired.models[model_id], "everything")
    return _Files(as_outline(model), read_model_files(model, desired).draft_checkpoint)
