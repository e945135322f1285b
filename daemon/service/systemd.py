"""Tells systemd when the daemon is ready, reloading or stopping, by the protocol of sd_notify(3)."""

import asyncio
import logging
import os
import socket
import time

from backends.serving.registry import ModelRegistry
from daemon.reconciler.reloader import Reloader

_POLL_S = 0.25
_MAX_STATUS_CHARACTERS = 500  # systemd ignores a message of more than 4 KiB.
_WORKER_EXIT_S = 60  # Time to end the workers after the drain.

log = logging.getLogger(__name__)


class Notifier:
    """Does nothing unless a service manager has set NOTIFY_SOCKET."""

    def __init__(self, registry: ModelRegistry, reloader: Reloader) -> None:
        self._registry = registry
        self._reloader = reloader
        # Workers must not inherit the variable. A leading @ means Linux's abstract namespace.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._is_ready = False

    async def run(self) -> None:
        """Keeps the line of `systemctl status` current, and reports the end of start-up and of each reload.

        A model that has failed counts as done. Otherwise `systemctl start` would wait for it forever.
        """
        reported = None
        while self._address:
            if not self._is_ready and self._registry.started and not self._reloader.status.applying:
                reported = self._describe()
                self._is_ready = self._send(READY=1, STATUS=reported)
            elif (status := self._describe()) != reported:
                reported = status
                self._send(STATUS=status)
            await asyncio.sleep(_POLL_S)

    def report_reload(self) -> None:
        if self._is_ready:
            self._is_ready = False
            self._send(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)

    def report_stop(self, drain_s: float) -> None:
        """Asks for the time that the drain may take, so that the unit need not repeat the config's limit."""
        self._is_ready = False  # A SIGHUP during the drain is then not reported.
        timeout_us = int((drain_s + _WORKER_EXIT_S) * 1e6)
        self._send(STOPPING=1, STATUS="Finishing the running requests", EXTEND_TIMEOUT_USEC=timeout_us)

    def _describe(self) -> str:
        error = self._reloader.status.error
        parts = [f"The config was refused: {error}"] if error else []
        parts += [f"{entry.id}: {entry.state}" for entry in self._registry.all_entries().values()]
        # A line break in a model's name would begin another field of the message.
        printable = "".join(char if char.isprintable() else " " for char in "; ".join(parts))
        return printable[:_MAX_STATUS_CHARACTERS] or "No model is loaded"

    def _send(self, **fields: object) -> bool:
        """Returns False if systemd is too busy to take the message now."""
        if self._address:
            message = "\n".join(f"{name}={value}" for name, value in fields.items())
            try:
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                    sender.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)
            except BlockingIOError:
                return False
            except OSError as error:
                log.warning("systemd cannot be notified at NOTIFY_SOCKET (%r): %s", self._address, error)
                self._address = ""
        return True
