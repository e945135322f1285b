"""Runs kernel tests in Triton's interpreter, on a machine with no GPU."""

import os
import subprocess
import sys

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def run_interpreted(*pytest_arguments):
    """Triton chooses the interpreter when it is imported, so the tests need a process of their own."""
    options = ["-q", "-o", "addopts=--import-mode=importlib", "-p", __name__]
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", *options, *pytest_arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-4000:] + result.stderr


def pytest_configure():
    """The interpreter patches triton.language anew for each call within a kernel. Once a launch is enough."""
    from triton.runtime import interpreter

    patch, launch, patched_modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch(function)

    def launch_unpatched(*arguments, **options):
        patched_modules.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_unpatched
