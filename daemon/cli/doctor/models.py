"""Reads the models' folders as the daemon would at start-up, and plans them. It never downloads."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from daemon.cli.console.terminal import one_line
from daemon.cli.doctor.messages import Finding, PlannedDevices, from_error
from daemon.config.load import LoadedConfig
from daemon.config.task_keys import settings_for_task
from daemon.reconciler.desired_state import DesiredState, check_names
from daemon.reconciler.resolve import read_model_files, resolve_any
from loaders.checkpoint.lora_folder import require_finite_values
from loaders.devices.device import Device
from loaders.devices.host_memory import read_host_memory
from loaders.errors import GpuloomError, ModelFolderError
from loaders.planner.planner import plan_turns
from loaders.planner.request import AnyModel, PlanRequest
from loaders.settings.model import EMBEDDING_KEY
from loaders.sources.encoder import EncoderSpec
from loaders.sources.hub import missing_hub_ids

_MODEL_REMEDY = "Fix or download again what is named here, or take it out of the config."


def check_models(
    loaded: LoadedConfig, devices: Sequence[Device], may_download: bool
) -> Iterator[Finding | PlannedDevices]:
    desired = DesiredState.at_start(loaded)
    if not desired.all_models:
        yield Finding("models", "warning", "The config names no model.", "Set model.model_name.")
        yield PlannedDevices(frozenset(), frozenset())
        return
    resolved = []
    for key, settings in desired.all_models.items():
        yield _check_model(desired, key, may_download)
        with suppress(GpuloomError):
            resolved.append(model := resolve_any(key, settings, loaded.config, "config"))
            if isinstance(model, EncoderSpec):
                warnings = (
                    ()
                    if key == EMBEDDING_KEY
                    else settings_for_task(settings, model.task, loaded.config).warnings
                )
                yield from (Finding("models", "warning", text, "Remove that key.") for text in warnings)
            else:
                remedy = "Remove the cause, or the setting."
                yield from (Finding("models", "warning", text, remedy) for text in model.warnings)
    if devices and len(resolved) == len(desired.all_models):
        yield from _check_plan(loaded, resolved, devices)
    else:
        text = "No plan was made: it needs the devices, and each model's config.json."
        yield Finding("plan", "warning", text, "Fix the problems above, then run `gpuloom plan`.")


def _check_model(desired: DesiredState, key: str, may_download: bool) -> Finding:
    settings = desired.all_models[key]
    name = settings.served_id
    try:
        if absent := missing_hub_ids(settings):
            return _not_downloaded(absent, may_download)
        model = resolve_any(key, settings, desired.loaded.config, "everything")
        if isinstance(model, EncoderSpec):
            _require_weights(model.folder)
            work = "reranking" if model.task == "rerank" else "embeddings"
            return Finding("models", "ok", one_line(f"{name}: {work} in {model.folder}"))
        read_model_files(model, desired)
        for adapter in model.spec.loras:
            require_finite_values(adapter)
    except GpuloomError as error:
        return from_error("models", f"{one_line(name)}: {error}", _MODEL_REMEDY)
    lines = [f"{name}: weights and tokenizer in {model.folder}"]
    lines += [f"draft in {model.draft_folder}"] if model.draft_folder else []
    lines += [f"adapter {choice.name}" for choice in model.settings.lora.loras]
    return Finding("models", "ok", "\n".join(map(one_line, lines)))


def _require_weights(folder: Path) -> None:
    if not any(path.is_file() for pattern in ("*.safetensors", "*.bin") for path in folder.glob(pattern)):
        raise ModelFolderError(f"{folder} holds no weights.")


def _not_downloaded(names: Sequence[str], may_download: bool) -> Finding:
    text = f"{' and '.join(names)} is not on this machine in full, so it was not checked."
    if may_download:
        return Finding("models", "warning", text, "`gpuloom serve` downloads it, if the hub has that name.")
    return Finding("models", "error", text, "Unset HF_HUB_OFFLINE, or copy the folder here.")


def _check_plan(
    loaded: LoadedConfig, resolved: Sequence[AnyModel], devices: Sequence[Device]
) -> Iterator[Finding | PlannedDevices]:
    try:
        check_names({model.key: model.settings for model in resolved if model.key != EMBEDDING_KEY})
        request = PlanRequest(
            (), devices, link_route=loaded.config.hardware.link_route, host=read_host_memory()
        )
        plans = plan_turns(request.with_models(resolved))
    except GpuloomError as error:
        yield from_error("plan", str(error), "Change the setting that is named here.")
        return
    if problems := dict.fromkeys(problem for plan in plans for problem in plan.problems):
        remedy = "Make one of these changes, or free memory; `gpuloom plan` draws the result."
        yield Finding("plan", "error", "\n".join(["It does not fit.", *problems]), remedy)
        return
    models = [model for plan in plans for model in plan.models]
    reasons = dict.fromkeys(one_line(f"{model.id}: {model.reason}") for model in models)
    for warning in dict.fromkeys(warning for model in models for warning in model.warnings):
        yield Finding("plan", "warning", one_line(warning), "Change that key, or remove it.")
    yield Finding("plan", "ok", "\n".join(["It fits.", *reasons]))
    replicas = [replica.device_indices for model in models for replica in model.replicas]
    yield PlannedDevices(
        frozenset(entry.device.index for plan in plans for entry in plan.devices if entry.planned_bytes),
        frozenset(tuple(sorted(indices)) for indices in replicas if len(indices) > 1),
    )
