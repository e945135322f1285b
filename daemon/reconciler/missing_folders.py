"""Lets a config serve while the folder of one of its models is absent, or is still being copied."""

import logging
from contextlib import suppress

from daemon.reconciler.desired_state import DesiredState
from daemon.reconciler.target import TargetState
from loaders.errors import GpuloomError, ModelFolderError
from loaders.settings.model import ModelSettings
from loaders.sources.hub import locate_model, missing_hub_ids
from loaders.sources.model_source import open_source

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
        source, spec = open_source(locate_model(settings, download="config")), None
        source.check_readable()
        if with_weights and not missing_hub_ids(settings):
            with suppress(GpuloomError):  # It is an encoder, or has a fault that waiting will not mend.
                spec = source.read_spec()
        if spec:
            source.find_checkpoint(spec)
    except ModelFolderError as error:
        return str(error)
    return None
