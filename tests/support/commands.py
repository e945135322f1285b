"""Runs `gpuloom` commands as a person would."""

import subprocess

from tests.support.daemon import GPULOOM, checkout_environment


def run_command(folder, *arguments, environment=None, typed=""):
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
