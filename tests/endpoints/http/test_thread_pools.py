import asyncio
import threading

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


def test_blocking_tasks_do_not_block_ordinary_ones():
    async def main():
        threads, release = ThreadPools(), threading.Event()
        waiting = [asyncio.create_task(threads.run(1, release.wait, may_block=True)) for _ in range(8)]
        try:
            assert await asyncio.wait_for(threads.run(10_000, lambda: "done"), 30) == "done"
            assert not any(task.done() for task in waiting)
        finally:
            release.set()
        await asyncio.gather(*waiting)

    asyncio.run(main())
