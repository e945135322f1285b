import asyncio
import gc
import threading
import weakref
from contextlib import suppress

import pytest

from endpoints.http.thread_pools import ThreadPools


def test_large_tasks_block_neither_ordinary_ones_nor_the_default_pool():
    release, begun = threading.Event(), []

    def large():
        begun.append(release.wait(20))

    async def scenario():
        threads = ThreadPools()
        tasks = [asyncio.create_task(threads.run(2**25, large)) for _ in range(64)]
        await asyncio.sleep(0)
        assert await threads.run(2**16, threading.current_thread) is not threading.current_thread()
        assert await asyncio.to_thread(len, begun) == 0
        for task in tasks[1:-1]:
            task.cancel()
        await asyncio.wait(tasks[1:-1])
        release.set()
        await asyncio.gather(tasks[0], tasks[-1])

    asyncio.run(scenario())
    assert begun == [True, True]  # The cancelled tasks never started.


@pytest.mark.parametrize("blocked_bytes", [1, 2**20])
@pytest.mark.parametrize(
    ("size_bytes", "options"),
    [
        (10_000, {}),
        (2**20, {}),
        (1, {"may_grow": True}),
        (1, {"may_block": True, "caller": "another"}),
        (2**20, {"may_block": True, "caller": "another"}),
    ],
)
def test_blocked_calls_delay_only_the_blocking_calls_of_their_caller(blocked_bytes, size_bytes, options):
    async def main():
        threads, release = ThreadPools(), threading.Event()
        blocked = (threads.run(blocked_bytes, release.wait, may_block=True) for _ in range(40))
        waiting = [asyncio.create_task(call) for call in blocked]
        await asyncio.sleep(0)
        try:
            thread = await asyncio.wait_for(threads.run(size_bytes, threading.current_thread, **options), 30)
            assert thread is not threading.current_thread()
            assert not any(task.done() for task in waiting)
        finally:
            release.set()
        await asyncio.gather(*waiting)

    asyncio.run(main())


def test_queued_calls_take_turns_by_caller():
    async def main():
        threads, release, served = ThreadPools(), threading.Event(), []

        def serve(caller):
            release.wait(30)
            served.append(caller)

        calls = [asyncio.create_task(threads.run(2**20, serve, name, caller=name)) for name in "aaaabbbc"]
        await asyncio.sleep(0)
        release.set()
        await asyncio.gather(*calls)
        return "".join(served)

    assert asyncio.run(main()) == "abcababa"


def test_a_failed_call_frees_its_arguments_without_the_cycle_collector():
    class Body:
        pass

    def refuse(body):
        raise ValueError("too large")

    async def main():
        threads, freed = ThreadPools(), threading.Event()
        bodies = [Body()]
        weakref.finalize(bodies[0], freed.set)
        with suppress(ValueError):
            await threads.run(2**20, refuse, bodies.pop())
        return await asyncio.to_thread(freed.wait, 5)

    gc.disable()
    try:
        assert asyncio.run(main())
    finally:
        gc.enable()
