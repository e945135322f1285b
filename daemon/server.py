"""The daemon from start to stop: it opens the port, starts the reconciler and handles signals."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from backends.serving.launcher import Launcher, ProcessLauncher
from backends.serving.verdict import log_verdicts
from daemon.config.load import LoadedConfig
from daemon.reconciler.admin import Admin
from daemon.reconciler.context_updater import ContextUpdater, http_options
from daemon.reconciler.reconciler import Reconciler
from daemon.reconciler.reloader import FileFollower, Reloader
from daemon.service.example_request import example_request
from daemon.service.systemd import Notifier
from endpoints.app import create_app
from endpoints.generation.context import AppContext
from endpoints.http.server import HttpServer, is_loopback, local_url, open_port, raise_open_file_limit
from loaders.version import VERSION

_NICENESS = -10
_ABORT_GRACE_S = 2  # Time to tell clients that their requests were aborted.

log = logging.getLogger(__name__)


async def run_daemon(
    config_file: Path, read_config: Callable[[], LoadedConfig], launcher: Launcher | None = None
) -> None:
    """Raises if the config cannot be served. A model whose workers fail is only marked as failed."""
    log.info("Starting gpuloom %s.", VERSION)
    loaded = read_config()
    for warning in loaded.warnings:
        log.warning("%s", warning)
    raise_open_file_limit()
    if loaded.config.developer.realtime_process_priority:
        _raise_priority()
    listener = open_port(loaded.config.network.host, loaded.config.network.port)
    reconciler = Reconciler(loaded, launcher or ProcessLauncher())
    reloader = Reloader(reconciler, read_config)
    context = AppContext(
        http_options(loaded.config), reconciler.registry, Admin(reconciler, reloader), loaded.folder
    )
    context_updater = ContextUpdater(context, loaded, is_loopback(listener))
    reconciler.on_config = context_updater.apply
    follower = FileFollower(config_file.absolute(), reconciler, reloader, context_updater)
    notifier = Notifier(reconciler.registry, reloader)

    def on_hangup() -> None:
        notifier.report_reload()
        reloader.begin(explicit=True)

    loop, stop_signals = asyncio.get_running_loop(), asyncio.Queue[None]()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop_signals.put_nowait, None)
    loop.add_signal_handler(signal.SIGHUP, on_hangup)
    server, url = HttpServer(create_app(context), context), local_url(listener)
    log.info("Listening on %s. The status page is at %s/", url, url)
    serving = asyncio.create_task(server.serve([listener]))
    signalled = asyncio.create_task(stop_signals.get())
    start_up, following = reloader.start_up(), reconciler.spawn(follower.run())
    verdicts = asyncio.create_task(log_verdicts(reconciler.registry))
    notifying = asyncio.create_task(notifier.run())
    try:
        await _first_of(serving, signalled, start_up)
        if start_up.done() and not start_up.cancelled():
            start_up.result()
            gc.freeze()  # Otherwise every full collection scans all imports and stalls the streams.
            gc.set_threshold(20_000)  # At the default of 700, GC takes a third of a request burst.
            if model := next(filter(None, (entry.model for entry in reconciler.registry.entries())), None):
                is_chat = bool(model.text.template)
                command = example_request(url, model.id, is_chat, context.keys, loaded.keys_file)
                log.info("Try it:\n%s", command)
            del model  # This frame must not keep an unloaded model alive.
        await _first_of(serving, signalled)

        following.cancel()
        notifying.cancel()
        server.should_exit = True
        limit_s = reconciler.registry.admission.limits.shutdown_timeout_s
        notifier.report_stop(limit_s)
        log.info("Stopping. Running requests get %g s; a second signal ends them now.", limit_s)
        signalled = asyncio.create_task(stop_signals.get())
        await _first_of(serving, signalled, timeout_s=limit_s)
    finally:
        signalled.cancel()
        verdicts.cancel()
        notifying.cancel()
        server.should_exit = True
        await reconciler.stop()
        await _first_of(serving, timeout_s=_ABORT_GRACE_S)
        server.drop_connections()
        await serving


async def _first_of(*tasks: asyncio.Task[Any], timeout_s: float | None = None) -> None:
    await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)


def _raise_priority() -> None:
    """Linux applies niceness to the calling thread and what it starts later, so call this early.

    A real-time scheduling class would let a busy worker starve the whole machine.
    """
    try:
        os.setpriority(os.PRIO_PROCESS, 0, min(_NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
    except PermissionError:
        log.warning("developer.realtime_process_priority has no effect: it needs root or CAP_SYS_NICE.")
