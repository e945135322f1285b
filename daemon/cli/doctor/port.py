"""Checks the keys file, and whether the port is free, held by this config's daemon, or held by another."""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress

import psutil

from daemon.cli.console.address import ServerAddress, find_server
from daemon.cli.console.status import Status
from daemon.cli.doctor.messages import Finding, RunningDaemon, from_error
from daemon.config.load import LoadedConfig
from endpoints.http.keys import read_keys
from endpoints.http.server import open_port
from loaders.errors import GpuloomError

_ANSWER_TIMEOUT_S = 10


def check_port(loaded: LoadedConfig) -> Iterator[Finding | RunningDaemon]:
    network = loaded.config.network
    if not network.disable_auth:
        yield _check_keys(loaded)
    address = f"Port {network.port} on {network.host}"
    try:
        open_port(network.host, network.port).close()
    except GpuloomError as error:
        if getattr(error.__context__, "errno", None) != errno.EADDRINUSE:
            yield from_error("port", str(error), "Use an address of this machine, and a port above 1023.")
            return
    else:
        yield Finding("port", "ok", f"{address} is free.")
        return
    try:
        status = _fetch_status(loaded)
    except GpuloomError:
        text = f"{address} is held by {_holder(network.port)}, which does not answer as this config's daemon."
        yield Finding("port", "error", text, "Stop that program, or change network.port.")
        return
    yield RunningDaemon(status)
    yield Finding("port", "ok", f"{address} is held by this config's daemon, whose memory counts as free.")
    for model in status.all_models:
        if model.state == "failed":
            text = f"{model.id!r} has failed in the running daemon: {model.error}"
            yield Finding("daemon", "warning", text, "Fix the cause, then save the config to try again.")


def _fetch_status(loaded: LoadedConfig) -> Status:
    """Sends the admin key only after a 401 or 403, since any program may hold the port."""
    # aiohttp is slow to import, and is needed only if the port is taken.
    from daemon.cli.console.client import KeyRefusedError, fetch

    server = find_server(loaded.path, None, None, admin=True)
    try:
        return fetch(ServerAddress(server.base_url), "/status", Status, _ANSWER_TIMEOUT_S)
    except KeyRefusedError:
        return fetch(server, "/status", Status, _ANSWER_TIMEOUT_S)


def _check_keys(loaded: LoadedConfig) -> Finding:
    path, remedy = loaded.keys_file, "Or set network.api_tokens_file to another place."
    try:
        if path.exists():
            read_keys(path)
            return Finding("keys", "ok", f"{path} holds the keys.")
    except (GpuloomError, OSError) as error:
        return from_error("keys", str(error), f"Fix the file, and let this user read it. {remedy}")
    if os.access(next(folder for folder in path.parents if folder.exists()), os.W_OK):
        return Finding("keys", "ok", f"{path} is made at the first start.")
    return Finding("keys", "error", f"{path} cannot be made.", f"Let this user write there. {remedy}")


def _holder(port: int) -> str:
    with suppress(psutil.Error, OSError):
        for sock in psutil.net_connections("tcp"):
            if sock.status == psutil.CONN_LISTEN and sock.laddr and sock.laddr.port == port and sock.pid:
                return f"{psutil.Process(sock.pid).name()!r} (pid {sock.pid})"
    return "another program"
