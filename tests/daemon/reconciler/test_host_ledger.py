"""Loads and reloads count the host's memory, on a host that fake workers fill as their plans say."""

import pytest

from daemon.reconciler import devices
from loaders.devices.device import GIB
from loaders.devices.host_memory import HostMemory


@pytest.fixture
def host_rig(make_rig, monkeypatch):
    """Returns a rig, and the list of what its workers held of the host each time that one started."""

    def make(total_gib, models):
        rig, held = make_rig([1, 1], models), []

        def held_bytes():
            return sum(replica.plan.host_bytes for replica in rig.registry.all_replicas())

        total_bytes, start = total_gib * GIB, rig.launcher.start
        monkeypatch.setattr(
            devices, "read_host_memory", lambda: HostMemory(total_bytes, total_bytes - held_bytes())
        )

        async def recording_start(*arguments, **options):
            held.append(
                (round(held_bytes() / GIB), sum(own.is_serving for own in rig.registry.all_replicas()))
            )
            return await start(*arguments, **options)

        rig.launcher.start = recording_start
        return rig, held

    return make


def cached(name, gib, **settings):
    return {"model_name": name, "cache_size": 256, "memory": {"sysmem_kv_cache": gib * 1024}, **settings}


@pytest.mark.parametrize(("total_gib", "peak_gib", "serving"), [(32, 14, 2), (10, 7, 1)])
def test_a_swap_waits_for_host_memory_one_replica_at_a_time(host_rig, total_gib, peak_gib, serving):
    rig, held = host_rig(total_gib, [cached("a", 8, replicas=2)])

    async def scenario():
        await rig.start_up
        held.clear()
        await rig.save(models=[cached("a", 6, replicas=2)])
        assert max(gib for gib, _ in held) == peak_gib
        assert min(count for _, count in held) == serving
        await rig.generate("a")

    rig.run(scenario)


def test_a_load_gets_only_the_host_memory_that_is_left(host_rig, caplog):
    rig, _ = host_rig(16, [cached("a", 8, gpus=[0])])

    async def scenario():
        await rig.start_up
        await rig.load("b", gpus=[1], memory={"sysmem_kv_cache": 8192})
        await rig.load("c", gpus=[1], memory={"sysmem_kv_cache": 4096})
        plans = rig.reconciler.current.plan.models
        assert {own.id: round(own.replicas[0].host_bytes / GIB) for own in plans} == {"a": 8, "b": 0, "c": 4}
        assert "Serving b without sysmem_kv_cache" in caplog.text
        assert rig.launcher.num_started == 3

    rig.run(scenario)
