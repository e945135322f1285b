"""Starts CPU workers by forking a process that has already imported torch, which saves seconds for each.

A forked worker runs its real entry point, with the environment, folder and descriptors that the daemon gave
it. Only its parent differs, so a test of how workers start or die with the daemon does without this.
"""

import fcntl
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from loaders.process.child import Child, start_child

# This variable names the folder that has a server's socket for each entry point.
FOLDER_VARIABLE = "FORK_SERVER_FOLDER"
PRELOADED = {
    "backends.worker.main": [
        "torch",
        "torch.distributed",
        "llguidance",
        "tokenizers",
        "pydantic",
        "jinja2",
        "numba",
    ],
    "backends.worker.embedding_main": ["sentence_transformers"],
}
# Libraries read these as they are imported, so the server needs what a worker is given.
IMPORT_ENVIRONMENT = {"GOMP_SPINCOUNT": "2000", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


@contextmanager
def fork_servers(environment: Mapping[str, str], more_libraries: Sequence[str] = ()) -> Iterator[str]:
    """Yields the value of FOLDER_VARIABLE. A server imports its libraries when it is first asked to fork."""
    with tempfile.TemporaryDirectory(prefix="fork-") as folder, ExitStack() as stack:
        for module, libraries in PRELOADED.items():
            with socket.create_server(str(Path(folder, module)), family=socket.AF_UNIX) as listener:
                server = subprocess.Popen(
                    [sys.executable, "-m", __name__, str(listener.fileno()), *libraries, *more_libraries],
                    env={**environment, **IMPORT_ENVIRONMENT},
                    pass_fds=[listener.fileno()],
                )
            stack.callback(server.wait)
            stack.callback(server.kill)
        yield folder


class _ForkedProcess:
    """What `Child` needs of a process. The server sends two lines: the pid, and later the exit code."""

    def __init__(self, control: socket.socket) -> None:
        self._lines = control.makefile()
        self.pid = int(self._lines.readline())

    def wait(self) -> int:
        with self._lines:
            return int(self._lines.readline() or -signal.SIGKILL)


def fork_child(module: str, environment: Mapping[str, str], descriptors: Sequence[int]) -> Child:
    """Stands in for `start_child`. CUDA reads its environment at import, so a GPU's worker is not forked."""
    if environment["CUDA_VISIBLE_DEVICES"]:
        return start_child(module, environment, descriptors)
    ours, theirs = socket.socketpair()
    with theirs, socket.socket(socket.AF_UNIX) as control:
        numbers = [theirs.fileno(), 1, 2, *descriptors]
        request = {"module": module, "environment": dict(environment), "folder": str(Path.cwd())}
        control.connect(str(Path(os.environ[FOLDER_VARIABLE], module)))
        socket.send_fds(control, [b"\n"], numbers)
        control.sendall(json.dumps(request | {"numbers": numbers}).encode() + b"\n")
        process: Any = _ForkedProcess(control)
    return Child(process, ours)


def _serve(listener: socket.socket, libraries: Sequence[str]) -> NoReturn:
    while True:
        control, _ = listener.accept()
        for library in libraries:
            importlib.import_module(library)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that supervisors need no reaping
        if os.fork() == 0:
            listener.close()
            _supervise(control)
        control.close()


def _supervise(control: socket.socket) -> NoReturn:
    """Is the worker's parent, and ends when the daemon does, which kills the worker."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, received, _, _ = socket.recv_fds(control, 1, 64)
    with control.makefile() as lines:
        request = json.loads(lines.readline())
    if (pid := os.fork()) == 0:
        os.setsid()
        control.sendall(b"%d\n" % os.getpid())
        control.close()
        _become_worker(request, received)
    for descriptor in received:
        os.close(descriptor)
    threading.Thread(target=lambda: (control.recv(1), os._exit(0)), daemon=True).start()
    control.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _become_worker(request: Any, received: Sequence[int]) -> NoReturn:
    import torch

    # Each descriptor gets the number that it has in the daemon, which another may hold here.
    spares = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(request["numbers"]) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for spare, number in zip(spares, request["numbers"], strict=True):
        os.dup2(spare, number)
        os.close(spare)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    sys.argv[1:] = [str(request["numbers"][0])]
    sys.orig_argv = [sys.executable, "-m", request["module"], *sys.argv[1:]]
    for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if (site := Path(folder, "sitecustomize.py")).is_file():
            runpy.run_path(str(site))
    runpy.run_module(request["module"], run_name="__main__", alter_sys=True)
    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
