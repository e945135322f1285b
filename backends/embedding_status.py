"""What /v1/status says of the embedding model."""

from typing import Any

from backends.model_entry import State
from backends.registry import ModelRegistry
from loaders.planning.plan import HOST_INDEX


def describe_embedding(registry: ModelRegistry) -> dict[str, Any] | None:
    """During a swap, `workers` lists the old and the new."""
    entry = registry.embedding
    if entry.id is None:
        return None
    workers = [
        {
            "pid": embedder.pid,
            "device": None if embedder.device.index == HOST_INDEX else embedder.device.index,
            "restarts": embedder.restarts,
            "planned_bytes": embedder.planned_bytes,
            "memory_bytes": embedder.memory_bytes,
            "peak_memory_bytes": embedder.peak_memory_bytes,
        }
        for embedder in entry.versions
    ]
    return {"id": entry.id, "state": _state(registry), "error": registry.embedding_error, "workers": workers}


def _state(registry: ModelRegistry) -> State:
    if registry.embedding_error:
        return "failed"
    if registry.embedding.expected:
        return "loading"
    return "ready" if registry.embedder else "draining"
