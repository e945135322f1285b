"""Runs a script in a network namespace that has only loopback, for clients that might call their makers.

A daemon in there needs `fork_workers=False`, because the fork servers run outside.
"""

import fcntl
import shutil
import socket
import struct
import subprocess
import sys

import pytest

from tests.support.daemon import checkout_environment

_UNSHARE = ("unshare", "--map-root-user", "--net")
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def run_isolated(script: str, *arguments: object) -> None:
    """The script must call `start_loopback` first. The test is skipped where namespaces are not allowed."""
    if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs network namespaces")
    command = [*_UNSHARE, sys.executable, script, *map(str, arguments)]
    subprocess.run(command, env=checkout_environment(), check=True)


def start_loopback() -> None:
    """Does what `ip link set lo up` does. It fails outside a namespace, so that no client runs there."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this network has more than loopback"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
