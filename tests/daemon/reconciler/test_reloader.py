"""Saves that overtake one another, or the start-up. No worker is started."""

import asyncio
import json
import threading

from backends.serving.launcher import ProcessLauncher
from daemon.config.load import load_config
from daemon.reconciler.reconciler import Reconciler
from daemon.reconciler.reloader import Reloader
from tests.support.serving import virtual_cpus


def test_the_newer_save_wins_even_if_the_older_one_is_read_later(tmp_path):
    path, has_read, may_return = tmp_path / "config.yml", threading.Event(), threading.Event()

    def write(log_prompt):
        path.write_text(json.dumps({"hardware": virtual_cpus(1), "logging": {"log_prompt": log_prompt}}))

    def read():
        loaded = load_config(path, environment={})
        if loaded.config.logging.log_prompt:
            has_read.set()
            may_return.wait(60)
        return loaded

    async def scenario():
        write(False)
        reloader = Reloader(reconciler := Reconciler(read(), ProcessLauncher()), read)
        await reloader.start_up()
        write(True)
        reloader.begin(explicit=False)
        await asyncio.to_thread(has_read.wait)
        write(False)
        await reloader.reload()
        may_return.set()
        while reloader.status.applying:
            await asyncio.sleep(0.01)
        await reconciler.stop()
        return reconciler.current.desired.loaded.config.logging.log_prompt

    assert asyncio.run(scenario()) is False
