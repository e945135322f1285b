"""Reads the models' folders as the daemon would at start-up, and plans them. It never downloads."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from daemon.cli.console.terminal import one_line
from daemon.cli.doctor.messages import Finding, PlannedDevices, from_error
from daemon.config.load import LoadedConfig
from daemon.reconciler.desired_state import DesiredState, check_names
from daemon.reconciler.resolve import read_model_files, resolve_model
from loaders.checkpoint.lora_folder import require_finite_values
from loaders.devices.device import Device
from loaders.errors import GpuloomError, ModelFolderError
from loaders.planner.planner import plan_turns
from loaders.planner.request import PlanRequest
from loaders.settings.model import EmbeddingSettings
from loaders.sources.embedding import EmbeddingSpec, read_embedding_spec
from loaders.sources.hub import missing_hub_ids
from loaders.sources.resolved import ResolvedModel

_MODEL_REMEDY = "Fix or download again what is named here, or take it out of the config."


def check_models(
    loaded: LoadedConfig, devices: Sequence[Device], may_download: bool
) -> Iterator[Finding | PlannedDevices]:
    desired, embeddings = DesiredState.at_start(loaded), loaded.config.embeddings
    has_embedding = bool(embeddings.embedding_model_name)
    if not desired.models and not has_embedding:
        yield Finding("models", "warning", "The config names no model.", "Set model.model_name.")
        yield PlannedDevices(frozenset(), frozenset())
        return
    resolved = []
    for name, settings in desired.models.items():
        yield _check_model(desired, name, may_download)
        with suppress(GpuloomError):
            resolved.append(model := resolve_model(settings, "config"))
            yield from (Finding("models", "warning", text, "Edit that file.") for text in model.warnings)
    embedding = None
    if has_embedding:
        yield _check_embedding(embeddings, may_download)
        with suppress(GpuloomError):
            embedding = read_embedding_spec(embeddings, "config")
    if devices and len(resolved) == len(desired.models) and has_embedding == bool(embedding):
        yield from _check_plan(loaded, resolved, devices, embedding)
    else:
        text = "No plan was made: it needs the devices, and each model's config.json."
        yield Finding("plan", "warning", text, "Fix the problems above, then run `gpuloom plan`.")


def _check_model(desired: DesiredState, name: str, may_download: bool) -> Finding:
    settings = desired.models[name]
    try:
        if absent := missing_hub_ids(settings):
            return _not_downloaded(absent, may_download)
        model = resolve_model(settings, "everything")
        read_model_files(model, desired)
        for adapter in model.spec.loras:
            require_finite_values(adapter)
    except GpuloomError as error:
        return from_error("models", f"{one_line(name)}: {error}", _MODEL_REMEDY)
    lines = [f"{name}: weights and tokenizer in {model.folder}"]
    lines += [f"draft in {model.draft_folder}"] if model.draft_folder else []
    lines += [f"adapter {choice.name}" for choice in model.settings.lora.loras]
    return Finding("models", "ok", "\n".join(map(one_line, lines)))


def _check_embedding(settings: EmbeddingSettings, may_download: bool) -> Finding:
    name = settings.embedding_model_name or ""
    try:
        if missing_hub_ids(settings):
            return _not_downloaded([name], may_download)
        model = read_embedding_spec(settings, "everything")
        _require_weights(model.folder)
    except GpuloomError as error:
        return from_error("models", f"{one_line(name)}: {error}", _MODEL_REMEDY)
    return Finding("models", "ok", one_line(f"{model.id}: embeddings in {model.folder}"))


def _require_weights(folder: Path) -> None:
    if not any(path.is_file() for pattern in ("*.safetensors", "*.bin") for path in folder.glob(pattern)):
        raise ModelFolderError(f"{folder} holds no weights.")


def _not_downloaded(names: Sequence[str], may_download: bool) -> Finding:
    text = f"{' and '.join(names)} is not on this machine in full, so it was not checked."
    if may_download:
        return Finding("models", "warning", text, "`gpuloom serve` downloads it, if the hub has that name.")
    return Finding("models", "error", text, "Unset HF_HUB_OFFLINE, or copy the folder here.")


def _check_plan(
    loaded: LoadedConfig,
    resolved: Sequence[ResolvedModel],
    devices: Sequence[Device],
    embedding: EmbeddingSpec | None,
) -> Iterator[Finding | PlannedDevices]:
    try:
        check_names({model.settings.served_id: model.settings for model in resolved})
        plans = plan_turns(PlanRequest(resolved, devices, embedding, loaded.config.hardware.link_route))
    except GpuloomError as error:
        yield from_error("plan", str(error), "Change the setting that is named here.")
        return
    if problems := dict.fromkeys(problem for plan in plans for problem in plan.problems):
        remedy = "Make one of these changes, or free memory; `gpuloom plan` draws the result."
        yield Finding("plan", "error", "\n".join(["It does not fit.", *problems]), remedy)
        return
    models = [model for plan in plans for model in plan.models]
    reasons = dict.fromkeys(one_line(f"{model.id}: {model.reason}") for model in models)
    yield Finding("plan", "ok", "\n".join(["It fits.", *reasons]))
    replicas = [replica.device_indices for model in models for replica in model.replicas]
    yield PlannedDevices(
        frozenset(entry.device.index for plan in plans for entry in plan.devices if entry.planned_bytes),
        frozenset(tuple(sorted(indices)) for indices in replicas if len(indices) > 1),
    )
