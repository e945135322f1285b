import asyncio
import threading

from endpoints.http.thread_pools import Offload


def test_large_jobs_hold_up_neither_ordinary_ones_nor_the_default_pool():
    release, begun = threading.Event(), []

    def large():
        begun.append(release.wait(20))

    async def scenario():
        offload = Offload()
        jobs = [asyncio.create_task(offload.run(large, 2**25)) for _ in range(64)]
        await asyncio.sleep(0)
        assert await offload.run(threading.current_thread, 2**16) is not threading.current_thread()
        assert await asyncio.to_thread(len, begun) == 0
        for job in jobs[1:-1]:
            job.cancel()
        await asyncio.wait(jobs[1:-1])
        release.set()
        await asyncio.gather(jobs[0], jobs[-1])

    asyncio.run(scenario())
    assert begun == [True, True]  # the jobs of clients that left were dropped


def test_work_that_waits_holds_up_no_other():
    async def main():
        offload, release = Offload(), threading.Event()
        waiting = [asyncio.create_task(offload.run(release.wait, 1, may_wait=True)) for _ in range(8)]
        try:
            assert await asyncio.wait_for(offload.run(lambda: "done", 10_000), 30) == "done"
            assert not any(task.done() for task in waiting)
        finally:
            release.set()
        await asyncio.gather(*waiting)

    asyncio.run(main())
