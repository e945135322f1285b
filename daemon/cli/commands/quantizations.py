"""Compares the GGUF quantizations of a repository or a folder, for `gpuloom plan --model`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from daemon.cli.console.terminal import escape_controls, one_line
from daemon.config.schema import Config
from daemon.reconciler.resolve import resolve_any, resolve_located
from loaders.checkpoint.gguf_file import open_gguf
from loaders.errors import GpuloomError
from loaders.planner.explain.phrases import format_bytes, format_devices
from loaders.planner.explain.report_json import model_plan_json
from loaders.planner.plan import ModelPlan
from loaders.planner.planner import fits, make_plan
from loaders.planner.request import PlanRequest
from loaders.settings.model import EMBEDDING_KEY
from loaders.sources.hub import locate_quantizations


class QuantizationPlan(NamedTuple):
    label: str
    file_bytes: int | None = None
    plan: ModelPlan | None = None  # None if it does not fit, or has an error
    error: str | None = None


def plan_quantizations(config: Config, machine: PlanRequest) -> list[QuantizationPlan]:
    """Returns nothing unless the config's one model has several quantizations. The smallest comes first."""
    settings = config.model
    if not (located := locate_quantizations(settings)):
        return []
    embedder = config.embeddings.as_model()
    encoders = [resolve_any(EMBEDDING_KEY, embedder, config, "config")] if embedder.model_name else []

    def plan_one(label: str, found: Path | GpuloomError) -> QuantizationPlan:
        if isinstance(found, GpuloomError):
            return QuantizationPlan(label, error=str(found))
        try:
            file_bytes = sum(part.version.size_bytes for part in open_gguf(found).parts)
            request = machine.with_models([resolve_located(settings, found, "config"), *encoders])
            return QuantizationPlan(
                label, file_bytes, make_plan(request).models[0] if fits(request) else None
            )
        except GpuloomError as error:
            return QuantizationPlan(label, error=str(error))

    options = [plan_one(label, found) for label, found in located.items()]
    return sorted(options, key=lambda option: (option.file_bytes is None, option.file_bytes or 0))


def draw_quantizations(name: str, options: Sequence[QuantizationPlan]) -> str:
    width = max(len(label) for label in ("Quantization", *(option.label for option in options)))
    lines = [f"{'Quantization':<{width}}  {'Files':>10}  {'Context':>9}  {'KV cache':>10}  Placement"]
    for label, file_bytes, plan, error in options:
        size = "" if file_bytes is None else format_bytes(file_bytes)
        result = f"{'':>9}  {'':>10}  {'cannot be served' if error else 'does not fit'}"
        if plan:
            devices = sorted({index for replica in plan.replicas for index in replica.device_indices})
            cache_tokens = sum(replica.cache_tokens for replica in plan.replicas)
            placement = f"{plan.strategy}, {format_devices(devices)}"
            result = f"{plan.limits.max_seq_len:>9,}  {cache_tokens:>10,}  {placement}"
        lines.append(f"{label:<{width}}  {size:>10}  {result}")
    if errors := [f"{option.label}: {option.error}" for option in options if option.error]:
        lines += ["", *errors]
    lines += ["", f"Context and KV cache are in tokens. To choose one, use --model {name}:QUANTIZATION."]
    return escape_controls("\n".join(map(one_line, lines)))


def quantizations_json(options: Sequence[QuantizationPlan]) -> dict[str, Any]:
    return {
        "fits": any(option.plan for option in options),
        "quantizations": [
            {
                "name": label,
                "file_bytes": file_bytes,
                "fits": plan is not None,
                "max_seq_len": plan and plan.limits.max_seq_len,
                "error": error,
                "model": plan and model_plan_json(plan),
            }
            for label, file_bytes, plan, error in options
        ],
    }
