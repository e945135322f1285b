"""An embedding model that is served without a daemon."""

from contextlib import asynccontextmanager

from backends.serving.embedding_model import Embedder
from backends.serving.launch_spec import EmbeddingLaunchSpec
from backends.serving.launcher import ProcessLauncher
from backends.serving.totals import ModelTotals
from loaders.devices.device import Device
from loaders.planner.embedding_memory import embedding_bytes
from loaders.planner.plan import EmbeddingPlan
from loaders.settings.hardware import HardwareSettings
from loaders.sources.embedding import embedding_fingerprint

CPU = Device(index=0, kind="cpu", name="CPU", total_bytes=2**34, free_bytes=2**34)


@asynccontextmanager
async def running_embedder(model, device=CPU, launcher=None, **hardware):
    plan = EmbeddingPlan(model.id, device, embedding_bytes(model, device), model.weights_bytes)
    launch_spec = EmbeddingLaunchSpec(
        model, (embedding_fingerprint(model.folder),), plan, HardwareSettings(**hardware)
    )
    embedder = Embedder(launch_spec, launcher or ProcessLauncher(), ModelTotals(), lambda: None)
    replica = embedder.add_replica(0)
    try:
        await replica.start()
        yield embedder
    finally:
        await embedder.remove_replica(replica, f"{model.id} is not loaded.")
