"""Changes that are planned, or take over, at the worst moment of another."""

import asyncio
from asyncio import create_task
from functools import partial

import pytest

from backends.errors import RefusedChangeError
from backends.protocol.messages import Heartbeat
from loaders.devices.device import GIB, MIB
from tests.daemon.reconciler.rig import until


@pytest.mark.parametrize("num_iterations", range(6))
def test_a_save_takes_over_from_one_whose_load_is_just_failing(make_rig, monkeypatch, num_iterations):
    rig = make_rig([1], [{"model_name": "a"}])

    async def scenario():
        await rig.start_up
        rig.launcher.held_loads.add(0)
        older = create_task(rig.save(models=[{"model_name": "a"}, {"model_name": "broken"}]))
        await until(lambda: rig.launcher.num_started == 2)
        (starting,) = (replica for replica in rig.registry.all_replicas() if not replica.is_ready)
        prepare = rig.reconciler.prepare

        async def prepare_until_the_failure(change):
            target = await prepare(change)
            rig.release()
            await asyncio.wait([starting._first_start])
            for _ in range(num_iterations):
                await asyncio.sleep(0)
            return target

        monkeypatch.setattr(rig.reconciler, "prepare", prepare_until_the_failure)
        newer = create_task(rig.save(models=[{"model_name": "a"}, {"model_name": "b"}]))
        await until(newer.done)
        await asyncio.gather(older, newer)
        assert rig.states() == {"a": "ready", "b": "ready"}

    rig.run(scenario)


def test_memory_that_a_loading_worker_has_yet_to_report_is_still_ours(make_rig, monkeypatch):
    free_bytes = GIB // 6  # for two copies, but not three
    monkeypatch.setattr("loaders.devices.inventory.read_cards", lambda environment: ())
    monkeypatch.setattr("loaders.devices.inventory.read_host_memory", lambda: (GIB, free_bytes))
    monkeypatch.setattr("tests.support.fake_worker.Heartbeat", partial(Heartbeat, memory_bytes=MIB))
    rig = make_rig([1], [{"model_name": "a"}], hardware={})

    async def scenario():
        nonlocal free_bytes
        rig.launcher.held_loads.add(0)
        await until(lambda: any(own.group.workers for own in rig.registry.all_replicas()))
        (replica,) = rig.registry.all_replicas()
        await until(lambda: replica.group.workers[0].heartbeat.memory_bytes)
        free_bytes -= replica.plan.shards[0].planned_bytes

        load = create_task(rig.load("b"))
        await until(lambda: load.done() or rig.launcher.num_started == 2)
        rig.release()
        await asyncio.gather(load, rig.start_up)
        assert rig.states() == {"a": "ready", "b": "ready"}

    rig.run(scenario)


def test_two_overlapping_saves_that_both_fail_leave_the_earlier_settings(make_rig):
    rig = make_rig([1], [{"model_name": "a"}], limits={"max_queued_requests": 5})

    async def scenario():
        await rig.start_up
        rig.launcher.held_loads.add(0)
        older = create_task(rig.save(models=[{"model_name": "broken"}], limits={"max_queued_requests": 7}))
        await until(lambda: rig.launcher.num_started == 2)
        rig.hub.failing.add("owner/b")
        rig.hub.is_open.set()
        with pytest.raises(RefusedChangeError, match="connection was lost"):
            await rig.save(models=[{"model_name": "owner/b"}])
        rig.release()
        await asyncio.gather(older, return_exceptions=True)
        await until(lambda: not rig.reloader.status.applying)
        assert rig.states() == {"a": "ready"}
        assert rig.registry.admission.limits.max_queued_requests == 5

    rig.run(scenario)
