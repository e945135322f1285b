"""An embedding model that is served without a daemon."""

from contextlib import asynccontextmanager

from backends.serving.encoder_model import ServedEncoder
from backends.serving.launch_spec import EncoderLaunchSpec
from backends.serving.launcher import ProcessLauncher
from backends.serving.totals import ModelTotals
from loaders.devices.device import Device
from loaders.planner.encoder_memory import encoder_bytes
from loaders.planner.plan import EncoderPlan
from loaders.settings.hardware import HardwareSettings
from loaders.sources.encoder import encoder_fingerprint

CPU = Device(index=0, kind="cpu", name="CPU", total_bytes=2**34, free_bytes=2**34)


@asynccontextmanager
async def running_embedder(model, device=CPU, launcher=None, **hardware):
    plan = EncoderPlan(model, device, encoder_bytes(model, device))
    launch_spec = EncoderLaunchSpec(
        model, (encoder_fingerprint(model.folder),), plan, HardwareSettings(**hardware)
    )
    embedder = ServedEncoder(launch_spec, launcher or ProcessLauncher(), ModelTotals(), lambda: None)
    replica = embedder.add_replica(0)
    try:
        await replica.start()
        yield embedder
    finally:
        await embedder.remove_replica(replica, f"{model.id} is not loaded.")
