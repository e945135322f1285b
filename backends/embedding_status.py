"""What /v1/status says of the embedding model."""

from typing import Any

from backends.embeddings.embedder import EmbeddingReplica
from backends.registry import ModelRegistry
from loaders.planning.plan import HOST_INDEX


def describe_embedding(registry: ModelRegistry) -> dict[str, Any] | None:
    """During a swap, `workers` lists the old and the new."""
    entry, embedder, error = registry.embedding, registry.embedder, registry.embedding_error
    if not entry.id:
        return None
    state = "ready" if embedder else "draining"
    if entry.expected and not (embedder and embedder is entry.versions[-1]):
        state = "loading"
    workers = [_describe_encoder(replica) for version in entry.versions for replica in version.replicas]
    return {"id": entry.id, "state": "failed" if error else state, "error": error, "workers": workers}


def _describe_encoder(replica: EmbeddingReplica) -> dict[str, Any]:
    (shard,), worker = replica.plan.shards, next(iter(replica.group.workers), None)
    return {
        "pid": worker and worker.process.pid,
        "device": None if shard.device.index == HOST_INDEX else shard.device.index,
        "restarts": replica.restarts,
        "planned_bytes": shard.planned_bytes,
        "memory_bytes": worker and worker.heartbeat.memory_bytes,
        "peak_memory_bytes": worker and worker.heartbeat.peak_memory_bytes,
    }
