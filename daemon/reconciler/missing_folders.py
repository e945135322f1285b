"""Lets a config serve while the folder of one of its models is absent, or is still being copied."""

import logging
from contextlib import suppress

from daemon.reconciler.desired_state import DesiredState
from daemon.reconciler.target import TargetState
from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.checkpoint.gguf_file import is_gguf, open_gguf
from loaders.errors import GpuloomError, ModelFolderError
from loaders.files.model_folder import read_json_object
from loaders.settings.model import ModelSettings
from loaders.sources.hub import locate_model, missing_hub_ids

log = logging.getLogger(__name__)


def set_aside_missing(desired: DesiredState, current: TargetState) -> tuple[DesiredState, set[str]]:
    """Defers the models of a reload whose files are missing, and returns the unreadable keys. Blocks.

    A missing folder is left to refuse the config if that looks like a typo: when no model of the config is
    there, or when the save takes a running model's place.
    """
    before, configured = current.desired, _ids(desired)
    errors = {}
    for key, settings in desired.models.items():
        loads_now = key in desired.running and key not in current.launch_specs and len(configured) > 1
        if key not in desired.unloaded | desired.replaced and (error := _find_missing(settings, loads_now)):
            errors[key] = error
    removed = (_ids(before) - configured) & current.launch_specs.keys()
    is_typo = bool(removed) or configured <= errors.keys()

    kept, deferred = set(), {}
    for key, error in errors.items():
        is_unchanged = bool(current.plan.devices) and desired.has_same_settings(before, key)
        if key not in current.launch_specs:
            if is_unchanged or not is_typo:
                deferred[key] = f"{key}: {error}"
        elif is_unchanged:
            log.warning("%s goes on serving, but could not be restarted: %s", key, error)
            kept.add(key)
    return desired.with_failures(deferred).with_deferred(deferred), kept | deferred.keys()


def _ids(desired: DesiredState) -> set[str]:
    return {settings.served_id for settings in desired.loaded.config.served_models}


def _find_missing(settings: ModelSettings, with_weights: bool) -> str | None:
    try:
        folder, spec = locate_model(settings, download="config"), None
        if is_gguf(folder):
            open_gguf(folder)
        else:
            read_json_object(folder / "config.json")
        if with_weights and not missing_hub_ids(settings):
            with suppress(GpuloomError):  # It is an encoder, or has a fault that waiting will not mend.
                spec = read_model_spec(folder)
        if spec:
            find_checkpoint(folder, spec)
    except ModelFolderError as error:
        return str(error)
    return None
