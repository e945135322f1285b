"""Raises the daemon's priority. A real-time class would let a busy worker starve the whole machine."""

import asyncio
import gc
import json
import logging
import os
import re
import shlex
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from backends.serving.language_model import ServedModel
from backends.serving.verdict import log_verdicts
from daemon.config.load import LoadedConfig
from daemon.reconciler.admin import Admin
from daemon.reconciler.context_updater import ContextUpdater, http_options
from daemon.reconciler.reconciler import Reconciler
from daemon.reconciler.reloader import FileFollower, Reloader
from endpoints.app import create_app
from endpoints.http.keys import Keys
from endpoints.http.server import HttpServer, is_loopback, local_url, open_port, raise_open_file_limit

_NICENESS = -10


def raise_priority() -> None:
    """Linux applies it to the calling thread and to what that starts later, so this comes first."""
    try:
        os.setpriority(os.PRIO_PROCESS, 0, min(_NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
    except PermissionError:
        logging.getLogger(__name__).warning(
            "developer.realtime_process_priority has no effect: it needs root or CAP_SYS_NICE."
        )


def curl_line(url: str, model: ServedModel, keys: Keys | None, keys_file: Path) -> str:
    body: dict[str, object] = {"model": model.id, "max_tokens": 64}
    if model.text.template:
        route, body["messages"] = "chat/completions", [{"role": "user", "content": "Say hello."}]
    else:
        route, body["prompt"] = "completions", "Once upon a time"
    words = ["curl", shlex.quote(f"{url}/v1/{route}"), "-H 'Content-Type: application/json'"]
    if keys:
        words.append(f'-H "Authorization: Bearer {_key_expression(keys, keys_file)}"')
    return " ".join([*words, "-d", shlex.quote(json.dumps(body))])


def _key_expression(keys: Keys, keys_file: Path) -> str:
    """The line is logged, so it holds a way to get the key and never the key."""
    if not all(re.fullmatch("[0-9a-f]{32}", key) for key in (*keys.api_keys, keys.admin_key)):
        return "$API_KEY"
    return f"$(grep -Eo '^[^#]*' {shlex.quote(str(keys_file))} | grep -Eo '[0-9a-f]{{32}}' | head -1)"


_LAST_WORDS_S = 2  # for clients to be told that their requests were cut short

log = logging.getLogger(__name__)


async def run_daemon(config_file: Path, read_config: Callable[[], LoadedConfig]) -> None:
    """Raises what makes the config unservable. A model whose workers fail only shows as failed."""
    loaded = read_config()
    for warning in loaded.warnings:
        log.warning("%s", warning)
    raise_open_file_limit()
    if loaded.config.developer.realtime_process_priority:
        raise_priority()
    listener = open_port(loaded.config.network.host, loaded.config.network.port)
    reconciler = Reconciler(loaded)
    reloader = Reloader(reconciler, read_config)
    app = create_app(reconciler.registry, None, http_options(loaded.config))
    app.state.control = Admin(reconciler, reloader)
    http_state = ContextUpdater(app.state, loaded, is_loopback(listener))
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
