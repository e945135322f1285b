"""The daemon from start to stop."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from backends.bottleneck.log_line import log_verdicts
from daemon.config.load import LoadedConfig
from daemon.curl_line import curl_line
from daemon.http_options import http_options
from daemon.listener import HttpServer, is_loopback, local_url, open_port
from daemon.live.admin import Admin
from daemon.live.following import FileFollower
from daemon.live.http_state import HttpState
from daemon.live.reconciler import Reconciler
from daemon.live.reloader import Reloader
from daemon.open_files import allow_many_open_files
from daemon.priority import raise_priority
from endpoints.app import create_app

_LAST_WORDS_S = 2  # for clients to be told that their requests were cut short

log = logging.getLogger(__name__)


async def run_daemon(config_file: Path, read_config: Callable[[], LoadedConfig]) -> None:
    """Raises what makes the config unservable. A model whose workers fail only shows as failed."""
    loaded = read_config()
    for warning in loaded.warnings:
        log.warning("%s", warning)
    allow_many_open_files()
    if loaded.config.developer.realtime_process_priority:
        raise_priority()
    listener = open_port(loaded.config.network)
    reconciler = Reconciler(loaded)
    reloader = Reloader(reconciler, read_config)
    app = create_app(reconciler.registry, None, http_options(loaded.config))
    app.state.control = Admin(reconciler, reloader)
    http_state = HttpState(app.state, loaded, is_loopback(listener))
    reconciler.on_config = http_state.apply
    follower = FileFollower(config_file.absolute(), reconciler, reloader, http_state)

    loop, stop_signals = asyncio.get_running_loop(), asyncio.Queue[None]()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop_signals.put_nowait, None)
    loop.add_signal_handler(signal.SIGHUP, reloader.begin, True)
    server, url = HttpServer(app), local_url(listener)
    log.info("Listening on %s.", url)
    serving, signalled = (
        asyncio.create_task(server.serve([listener])),
        asyncio.create_task(stop_signals.get()),
    )
    start_up, following = reloader.start_up(), reconciler.spawn(follower.run())
    verdicts = asyncio.create_task(log_verdicts(reconciler.registry))
    try:
        await _first_of(serving, signalled, start_up)
        if start_up.done() and not start_up.cancelled():
            start_up.result()
            gc.freeze()  # or each full collection walks all that was imported, while every stream waits
            gc.set_threshold(20_000)  # at the usual 700, collections take a third of a burst of requests
            if model := next(filter(None, (entry.model for entry in reconciler.registry.entries())), None):
                log.info("Try it:\n%s", curl_line(url, model, app.state.keys, loaded.keys_file))
            del model
        await _first_of(serving, signalled)

        following.cancel()
        server.should_exit = True
        limit_s = reconciler.registry.admission.limits.shutdown_timeout_s
        log.info("Stopping. Running requests get %g s; a second signal ends them now.", limit_s)
        signalled = asyncio.create_task(stop_signals.get())
        await _first_of(serving, signalled, timeout_s=limit_s)
    finally:
        signalled.cancel()
        verdicts.cancel()
        server.should_exit = True
        await reconciler.stop()
        await _first_of(serving, timeout_s=_LAST_WORDS_S)
        server.drop_connections()
        await serving


async def _first_of(*tasks: asyncio.Task[Any], timeout_s: float | None = None) -> None:
    await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
