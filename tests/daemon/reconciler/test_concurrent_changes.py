"""What goes ahead, and what waits, while a drain, a download or a load is held up."""

import asyncio
import logging
from asyncio import create_task

import pytest

from backends.errors import GenerationError, RefusedChangeError
from tests.daemon.reconciler.rig import until

ONE_COPY_GIB = 0.1
TWO_CARDS = [ONE_COPY_GIB] * 2
OPEN = {"disable_auth": True}


def on(card, name, **settings):
    return {"model_name": name, "gpus": [card], **settings}


async def held_request(rig, name, card=0):
    rig.launcher.held_steps.add(card)
    request = create_task(rig.generate(name))
    await until(lambda: rig.registry.all_entries()[name].is_busy)
    return request


async def drain_by_call(rig):
    await rig.start_up
    request = await held_request(rig, "a")
    change = create_task(rig.admin.unload("a", skip_queue=False))
    await until(lambda: rig.states()["a"] == "draining")
    return [change, request]


async def drain_by_save(rig):
    await rig.start_up
    request = await held_request(rig, "a")
    change = create_task(rig.save(models=[on(0, "b")]))
    await until(lambda: rig.states()["a"] == "draining")
    return [change, request]


async def download_by_save(rig):
    await rig.start_up
    change = create_task(rig.save(models=[on(0, "owner/b")]))
    await until(lambda: rig.hub.waiting)
    return [change]


async def load_by_call(rig):
    await rig.start_up
    rig.launcher.held_loads.add(0)
    change = create_task(rig.load("a", chunk_size=32))
    await until(lambda: rig.launcher.num_started == 2)
    return [change]


async def load_at_start(rig):
    rig.launcher.held_loads.add(0)
    await until(lambda: rig.launcher.num_started)
    return [rig.start_up]


async def download_at_start(rig):
    await until(lambda: rig.hub.waiting)
    return [rig.start_up]


@pytest.mark.parametrize(
    "hold", [drain_by_call, drain_by_save, download_by_save, load_by_call, load_at_start, download_at_start]
)
def test_server_settings_and_a_load_on_an_empty_card_wait_for_no_other_model(make_rig, hold):
    rig = make_rig(TWO_CARDS, [on(0, "owner/a" if hold is download_at_start else "a")], network=OPEN)

    async def scenario():
        held = await hold(rig)
        num_started = rig.launcher.num_started
        save = create_task(rig.save(network={}, limits={"max_queued_requests": 7}))
        await until(lambda: rig.context.keys)
        assert rig.registry.admission.limits.max_queued_requests == 7

        await rig.load("c", gpus=[1])
        assert await rig.generate("c") == ord("c")
        assert not any(task.done() for task in held)
        assert rig.launcher.num_started == num_started + 1, "a load that was under way began again"
        rig.release()
        await asyncio.gather(save, *held)
        assert rig.registry.ready and rig.states()["c"] == "ready"

    rig.run(scenario)


@pytest.mark.parametrize("hold", [drain_by_call, drain_by_save, load_by_call, load_at_start])
def test_a_model_that_a_save_adds_on_an_empty_card_serves_meanwhile(make_rig, hold):
    rig = make_rig(TWO_CARDS, [on(0, "a")])

    async def scenario():
        held = await hold(rig)
        num_started = rig.launcher.num_started
        save = create_task(rig.save(models=[*rig.config["models"], on(1, "c")]))
        await until(lambda: rig.states().get("c") == "ready")
        assert not any(task.done() for task in held) and rig.launcher.num_started == num_started + 1
        rig.release()
        await asyncio.gather(save, *held)

    rig.run(scenario)


@pytest.mark.parametrize("strategy", ["auto", "compact"])
def test_a_load_that_may_use_any_card_takes_the_empty_one(make_rig, strategy):
    rig = make_rig(TWO_CARDS, [on(0, "a")])

    async def scenario():
        held = await drain_by_call(rig)
        await rig.load("b", gpu_strategy=strategy)
        assert [replica.device_indices for replica in rig.registry.current("b").plan.replicas] == [{1}]
        assert all(device.budget_bytes for device in rig.registry.devices)
        rig.release()
        await asyncio.gather(*held)

    rig.run(scenario)


@pytest.mark.parametrize(("memory_gib", "waits"), [(ONE_COPY_GIB, True), (1, False)])
def test_a_load_on_the_same_card_waits_only_for_lack_of_room(make_rig, caplog, memory_gib, waits):
    rig = make_rig([memory_gib], [on(0, "a")])
    caplog.set_level(logging.INFO)

    async def scenario():
        held = await drain_by_call(rig)
        load = create_task(rig.load("b"))
        await until(lambda: load.done() or "waits for an earlier change to a" in caplog.text)
        assert load.done() != waits
        rig.release()
        await asyncio.gather(load, *held)
        assert rig.states() == {"a": "unloaded", "b": "ready"}

    rig.run(scenario)


@pytest.mark.parametrize("hold", [drain_by_call, drain_by_save])
@pytest.mark.parametrize("call", ["unload", "load"])
def test_skip_queue_cuts_an_earlier_drain_short(make_rig, hold, call):
    rig = make_rig([ONE_COPY_GIB], [on(0, "a")])

    async def scenario():
        change, request = await hold(rig)
        if call == "unload":
            await rig.admin.unload("a", skip_queue=True)
        else:
            await rig.load("c", keep_others=False, skip_queue=True)
        await change
        with pytest.raises(GenerationError, match=r"a was unloaded before this request ended\.$"):
            await request

    rig.run(scenario)


def test_skip_queue_spares_the_requests_of_a_model_that_is_not_in_its_way(make_rig):
    rig = make_rig(TWO_CARDS, [on(0, "a"), on(1, "b")])

    async def scenario():
        await rig.start_up
        cut, spared = await held_request(rig, "a"), await held_request(rig, "b", card=1)
        save = create_task(rig.save(models=[]))
        await until(lambda: rig.states() == {"a": "draining", "b": "draining"})
        unload = create_task(rig.admin.unload("a", skip_queue=True))
        with pytest.raises(GenerationError):
            await cut
        rig.release()
        assert await spared == ord("b")
        await asyncio.gather(save, unload)

    rig.run(scenario)


@pytest.mark.parametrize("by_save", [True, False])
def test_a_rollback_keeps_the_changes_that_overtook_it(make_rig, by_save):
    rig = make_rig([ONE_COPY_GIB] * 3, [on(0, "a"), on(2, "b")])

    async def scenario():
        await rig.start_up
        rig.launcher.held_loads.add(0)
        broken = on(0, "broken", id="a")
        failing = create_task(rig.save(models=[broken, on(2, "b")]) if by_save else rig.load(**broken))
        await until(lambda: rig.states()["a"] == "loading")
        await rig.load("c", gpus=[1])
        await rig.admin.unload("b", skip_queue=False)
        (worker,) = (own for own in rig.launcher.workers if own.device.index == 1)
        rig.release()
        with pytest.raises(RefusedChangeError, match="not finite"):
            await failing
        assert rig.states() == {"a": "ready", "b": "unloaded", "c": "ready"}
        assert await rig.generate("a") == ord("a") and worker in rig.launcher.workers

    rig.run(scenario)


def test_an_alias_that_a_rollback_needs_is_not_given_away(make_rig, caplog):
    rig = make_rig(TWO_CARDS, [on(0, "a", aliases=["chat"])])
    caplog.set_level(logging.INFO)

    async def scenario():
        await rig.start_up
        rig.launcher.held_loads.add(0)
        failing = create_task(rig.save(models=[on(0, "broken")]))
        await until(lambda: "broken" in rig.states())
        load = create_task(rig.load("c", gpus=[1], aliases=["chat"]))
        await until(lambda: "A change waits" in caplog.text)
        rig.release()
        for change, error in ((failing, "not finite"), (load, "both answer to 'chat'")):
            with pytest.raises(RefusedChangeError, match=error):
                await change
        assert await rig.generate("chat") == ord("a")

    rig.run(scenario)


def test_a_save_that_takes_over_and_fails_goes_back_to_the_last_good_config(make_rig):
    rig = make_rig([ONE_COPY_GIB], [on(0, "a")])

    async def scenario():
        await rig.start_up
        rig.launcher.held_loads.add(0)
        first = create_task(rig.save(models=[on(0, "b")]))
        await until(lambda: rig.launcher.num_started == 2)
        second = create_task(rig.save(models=[on(0, "broken")]))
        await until(lambda: rig.launcher.num_started == 3)
        rig.release()
        assert all(
            "not finite" in str(own) for own in await asyncio.gather(first, second, return_exceptions=True)
        )
        assert rig.states() == {"a": "ready"}

    rig.run(scenario)


@pytest.mark.parametrize(("before", "saved"), [(OPEN, {}), ({}, OPEN)])
def test_a_rollback_restores_server_settings_but_never_turns_keys_off(make_rig, before, saved):
    rig = make_rig([ONE_COPY_GIB], [on(0, "a")], network=before)

    async def scenario():
        await rig.start_up
        with pytest.raises(RefusedChangeError, match="not finite"):
            await rig.save(models=[on(0, "broken")], network=saved, logging={"log_prompt": True})
        assert rig.context.keys and not rig.context.options.log_prompt

    rig.run(scenario)


def test_a_newer_save_wins_over_one_that_still_downloads(make_rig):
    rig = make_rig([ONE_COPY_GIB], [on(0, "a")])

    async def scenario():
        held = await download_by_save(rig)
        await rig.save(models=[on(0, "c")])
        assert rig.hub.waiting and not rig.admin.config_status.applying
        rig.release()
        await asyncio.gather(*held)
        await until(lambda: not rig.hub.waiting)
        assert rig.states() == {"c": "ready"}

    rig.run(scenario)


def test_a_start_up_cancelled_by_a_save_that_then_fails_is_not_ready(make_rig):
    rig = make_rig([ONE_COPY_GIB], [on(0, "owner/a")])
    rig.hub.failing.add("owner/b")

    async def scenario():
        await download_at_start(rig)
        save = create_task(rig.save(models=[on(0, "owner/b")]))
        await until(lambda: len(rig.hub.waiting) == 2)
        rig.release()
        with pytest.raises(RefusedChangeError, match="the connection was lost"):
            await save
        await rig.start_up
        (problem,) = rig.registry.problems()
        assert rig.registry.started and not rig.registry.ready and "the connection was lost" in problem
        await rig.save(models=[on(0, "owner/a")])
        assert rig.registry.ready and await rig.generate("a") == ord("a")

    rig.run(scenario)
