import asyncio
import threading

import pynvml
import pytest
from prometheus_client import CollectorRegistry

from backends.serving.admission import Admission
from backends.serving.registry import ModelRegistry
from backends.serving.totals import Histogram, ModelTotals
from daemon.reconciler import devices as card_watch
from endpoints.monitoring.metrics import RegistryCollector
from loaders.devices.device import MIB
from loaders.devices.inventory import read_inventory
from loaders.errors import GpuloomError
from loaders.planner.plan import DevicePlan
from loaders.settings.hardware import HardwareSettings
from loaders.settings.limits import LimitSettings
from loaders.settings.model import ModelSettings
from tests.support.nvml import FakeCard, install_fake_nvml


@pytest.fixture
def registry():
    return ModelRegistry(Admission(False, (), LimitSettings()), None)


def test_tokens_that_arrive_together_split_their_latency():
    durations = Histogram((0.25, 1.0))
    durations.add(1.0, 4)
    durations.add(0.5)
    durations.add(3.0, 2)
    assert (durations.counts, durations.sum_s) == ([4, 1, 2], 4.5)


@pytest.mark.parametrize(
    ("error", "outcome"), [(GpuloomError, "failed"), (asyncio.CancelledError, "cancelled")]
)
def test_failed_and_cancelled_loads_are_counted(error, outcome):
    totals = ModelTotals()
    with pytest.raises(error), totals.counting_load():
        raise error("no")
    assert totals.loads == {outcome: 1}


def test_totals_are_kept_for_only_a_few_unloaded_models(registry):
    staying = ModelSettings(model_name="staying")
    for number in range(100):
        registry.set_models(
            {staying.served_id: staying, f"m{number}": ModelSettings(model_name=f"m{number}")}, {}
        )
    samples = [sample for family in RegistryCollector(registry).collect() for sample in family.samples]
    assert {sample.labels["model"] for sample in samples} == {"staying", *(f"m{n}" for n in range(83, 100))}


def test_gpu_metrics_disappear_while_the_driver_hangs(registry, monkeypatch, tmp_path):
    install_fake_nvml(monkeypatch, tmp_path, [FakeCard("GPU-a", free_mib=24000, busy_percent=30)])
    monkeypatch.setattr(card_watch, "_INTERVAL_S", 0.01)
    monkeypatch.setattr(card_watch, "_STALE_AFTER_S", 0.05)
    registry.devices = tuple(DevicePlan(device, 0, 0) for device in read_inventory(HardwareSettings(), {}))
    metrics, answering = CollectorRegistry(), threading.Event()
    metrics.register(RegistryCollector(registry))
    names = ("gpuloom_device_memory_used_bytes", "gpuloom_device_utilization_ratio")

    async def until(figures):
        async with asyncio.timeout(20):
            while [metrics.get_sample_value(name, {"device": "0"}) for name in names] != figures:
                await asyncio.sleep(0.01)

    async def watch():
        watching = asyncio.create_task(card_watch.watch_cards(registry))
        await until([576 * MIB, 0.3])
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: answering.wait(20))
        await until([None, None])
        answering.set()
        await until([576 * MIB, 0.3])
        watching.cancel()

    asyncio.run(watch())
