"""Runs `gpuloom` commands, in this process where possible."""

import contextlib
import io
import os
import signal
import subprocess
import sys
from unittest import mock

from daemon.cli import main
from tests.support.daemon import GPULOOM, checkout_environment


def call_command(folder, *arguments, environment=None, typed=""):
    """Calls the entry point in this process, with its own folder, environment and standard streams."""
    argv = ["gpuloom", *map(str, arguments)]
    stdin, stdout, stderr = (
        io.TextIOWrapper(io.BytesIO(data), "utf-8") for data in (typed.encode(), b"", b"")
    )
    exit_code = 0
    with (
        contextlib.chdir(folder),
        mock.patch.dict(os.environ, checkout_environment() | (environment or {}), clear=True),
        mock.patch.multiple(
            sys, argv=argv, stdin=stdin, stdout=stdout, stderr=stderr, excepthook=sys.excepthook
        ),
    ):
        try:
            main()
        except SystemExit as end:
            exit_code = end.code or 0
    return subprocess.CompletedProcess(
        argv, exit_code, *(out.detach().getvalue().decode() for out in (stdout, stderr))
    )


def run_command(folder, *arguments, environment=None, typed=""):
    """Runs a command in a new interpreter, for tests of its imports, its standard error or a driver."""
    done = subprocess.run(
        [*GPULOOM, *map(str, arguments)],
        cwd=folder,
        env=checkout_environment() | (environment or {}),
        input=typed,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def run_and_list_imports(folder, *arguments):
    """Returns the finished command, and the names of the modules that it imported."""
    done = run_command(folder, *arguments, environment={"PYTHONPROFILEIMPORTTIME": "1"})
    return done, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@contextlib.contextmanager
def started_command(folder, *arguments, environment=None):
    """Yields a running command with piped streams, on which SIGINT acts as Ctrl-C."""
    with subprocess.Popen(
        [*GPULOOM, *arguments],
        cwd=folder,
        env=checkout_environment() | (environment or {}),
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    ) as process:
        try:
            yield process
        finally:
            process.kill()
