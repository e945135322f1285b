"""The keys, and the port: free, held by the config's own daemon, or held by something else."""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress

import psutil

from daemon.config.load import LoadedConfig
from daemon.console.client import KeyRefusedError, fetch
from daemon.console.status import Status
from daemon.doctor.findings import Finding, from_error
from daemon.doctor.messages import OwnDaemon
from daemon.listener import open_port
from daemon.target import Target, find_target
from endpoints.auth import read_keys
from loaders.errors import GpuloomError

_ANSWER_TIMEOUT_S = 10


def check_port(loaded: LoadedConfig) -> Iterator[Finding | OwnDaemon]:
    network = loaded.config.network
    if not network.disable_auth:
        yield _check_keys(loaded)
    address = f"Port {network.port} on {network.host}"
    try:
        open_port(network).close()
    except GpuloomError as error:
        if getattr(error.__context__, "errno", None) != errno.EADDRINUSE:
            yield from_error("port", str(error), "Use an address of this machine, and a port above 1023.")
            return
    else:
        yield Finding("port", "ok", f"{address} is free.")
        return
    try:
        status = _ask_status(loaded)
    except GpuloomError:
        text = f"{address} is held by {_holder(network.port)}, which does not answer as this config's daemon."
        yield Finding("port", "error", text, "Stop that program, or change network.port.")
        return
    yield OwnDaemon(status)
    yield Finding("port", "ok", f"{address} is held by this config's daemon, whose memory counts as free.")
    for model in status.every_model:
        if model.state == "failed":
            text = f"{model.id!r} has failed in the running daemon: {model.error}"
            yield Finding("daemon", "warning", text, "Mend the cause, then save the config to try again.")


def _ask_status(loaded: LoadedConfig) -> Status:
    """The key is sent only when asked for, since the port may be any program's."""
    target = find_target(loaded.path, None, None, admin=True)
    try:
        return fetch(Target(target.base_url), "/status", Status, _ANSWER_TIMEOUT_S)
    except KeyRefusedError:
        return fetch(target, "/status", Status, _ANSWER_TIMEOUT_S)


def _check_keys(loaded: LoadedConfig) -> Finding:
    path, remedy = loaded.keys_file, "Or set network.api_tokens_file to another place."
    try:
        if path.exists():
            read_keys(path)
            return Finding("keys", "ok", f"{path} holds the keys.")
    except (GpuloomError, OSError) as error:
        return from_error("keys", str(error), f"Mend the file, and let this user read it. {remedy}")
    if os.access(next(folder for folder in path.parents if folder.exists()), os.W_OK):
        return Finding("keys", "ok", f"{path} is made at the first start.")
    return Finding("keys", "error", f"{path} cannot be made.", f"Let this user write there. {remedy}")


def _holder(port: int) -> str:
    with suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port and each.pid:
                return f"{psutil.Process(each.pid).name()!r} (pid {each.pid})"
    return "another program"
