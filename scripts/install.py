"""Set up a virtual environment with gpuloom and the build of PyTorch that suits this machine.

TORCH_BUILD names the build: auto (the default), pypi, cpu, or one of PyTorch's CUDA builds such as cu126.
The choice is remembered. When nothing has changed since the last run, this does nothing.
"""

# This runs before anything is installed, perhaps on a Python that is too old: the standard library
# alone, and syntax that Python 3.8 reads.
from __future__ import annotations

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import asdict, dataclass, replace
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
TORCH_VERSION = "2.13.0"
CUDA_12_BUILD = "cu126"
OLDEST_PYTHON = (3, 11)
# Debian 12's pip 23.0.1 discards PyTorch's index entry for typing_extensions, for an "inconsistent Name".
PIP_REQUIREMENT = "pip>=24"


class InstallError(Exception):
    """Set-up cannot go on. The message has the remedy."""


@dataclass(frozen=True)
class Gpus:
    driver: int
    compute_capabilities: tuple[float, ...]


@dataclass(frozen=True)
class Record:
    """What an environment holds. It is kept inside that environment."""

    requested_build: str = "auto"
    build: str = ""
    fingerprint: str = ""
    dev: bool = False
    embeddings: bool = False


def find_gpus() -> Gpus | None:
    rows = _query_gpus("driver_version")
    if not rows:
        return None
    # A query of its own: old drivers refuse this field.
    return Gpus(int(rows[0]), tuple(_query_gpus("compute_cap")))


def _query_gpus(field: str) -> list[float]:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [float(number) for number in re.findall(r"^\s*(\d+\.\d+)", output, re.MULTILINE)]


def choose_build(requested: str, gpus: Gpus | None, installed: str = "") -> str:
    if requested != "auto":
        if not re.fullmatch(r"pypi|cpu|cu\d{3}", requested):
            raise InstallError(
                f"TORCH_BUILD is {requested!r}; write auto, pypi, cpu, or a name such as {CUDA_12_BUILD}"
            )
        return requested
    if gpus is None:
        # A driver that is down for a moment must not cost a working environment.
        return installed or "pypi"
    # PyPI's build is for CUDA 13: driver 580 and Turing onwards. CUDA 12.6 has no kernels for Blackwell.
    if gpus.driver >= 580:
        return CUDA_12_BUILD if min(gpus.compute_capabilities, default=7.5) < 7.5 else "pypi"
    needed_driver = 580 if max(gpus.compute_capabilities, default=0) >= 10 else 525
    if gpus.driver < needed_driver:
        raise InstallError(
            f"the NVIDIA driver is {gpus.driver}, and torch {TORCH_VERSION} needs {needed_driver} or later "
            "for these cards. Update the driver, or set TORCH_BUILD=cpu to do without them."
        )
    return CUDA_12_BUILD


def torch_arguments(build: str) -> list[str]:
    if build == "pypi":
        return [f"torch=={TORCH_VERSION}"]
    return [f"torch=={TORCH_VERSION}+{build}", "--index-url", f"https://download.pytorch.org/whl/{build}"]


def install(environment: Path, *, dev: bool, torch_only: bool, embeddings: bool = False) -> None:
    python = environment / "bin" / "python"
    record_file = environment / "gpuloom-install.json"
    old = _read_record(record_file)
    requested = os.environ.get("TORCH_BUILD", "").strip().lower() or old.requested_build
    gpus = find_gpus()
    build = choose_build(requested, gpus, old.build)
    dev, embeddings = dev or old.dev, embeddings or old.embeddings
    new = Record(requested, build, "" if torch_only else _fingerprint(environment), dev, embeddings)
    if new == old and python.exists():
        return

    _say(f"Setting up {environment} with torch {TORCH_VERSION} ({build} build).")
    if gpus and build != "cpu" and not _can_compile():
        _say(
            "warning: Triton needs a C compiler and Python's headers to start GPU kernels. "
            "On Debian and Ubuntu: apt install gcc python3-dev"
        )
    pip = [str(python), "-m", "pip", "install"]
    no_torch = f"pip could not install the {build} build of torch"
    # CUDA 12 and 13 libraries overwrite one another's files, so another build needs an empty environment.
    # Only an environment with a record is emptied: any other was not made here.
    start_over = bool(old.build) and (old.build != build or not python.exists())
    if start_over and python.exists():
        _run([*pip, "--dry-run", "--no-deps", "--ignore-installed", *torch_arguments(build)], no_torch)
    if start_over or not (environment / "bin" / "pip").exists():
        _run(
            [sys.executable, "-m", "venv", *(["--clear"] if start_over else []), str(environment)],
            "could not make a virtual environment. On Debian and Ubuntu: apt install python3-venv",
        )
    if build != "pypi":
        _run([*pip, PIP_REQUIREMENT], "pip could not upgrade itself, which PyTorch's index needs")
    _run([*pip, *torch_arguments(build)], no_torch)
    record_file.write_text(json.dumps(asdict(replace(new, fingerprint=""))))
    if not torch_only:
        extras = [name for name, wanted in (("dev", dev), ("embeddings", embeddings)) if wanted]
        project = f"{CHECKOUT}[{','.join([*extras, 'vision'])}]"
        _run([*pip, f"torch=={TORCH_VERSION}", "--editable", project], "pip could not install gpuloom")
        record_file.write_text(json.dumps(asdict(new)))


def _read_record(path: Path) -> Record:
    try:
        return Record(**json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        return Record()


def _fingerprint(environment: Path) -> str:
    """Changes with the dependencies, and when the checkout moves: an environment holds absolute paths."""
    places = os.fsencode(f"{TORCH_VERSION} {CHECKOUT} {environment}")
    return hashlib.sha256(places + (CHECKOUT / "pyproject.toml").read_bytes()).hexdigest()


def _can_compile() -> bool:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and (Path(sysconfig.get_paths()["include"]) / "Python.h").exists()


def _run(command: list[str], failure: str) -> None:
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0:
        raise InstallError(f"{failure} (the cause is printed above)")


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _switch_to_newer_python() -> None:
    for name in ("python3.12", "python3.11", "python3.13"):
        python = shutil.which(name)
        # Version managers leave a command on the PATH for versions that they then refuse to run.
        if python and subprocess.run([python, "--version"], capture_output=True, check=False).returncode == 0:
            os.execv(python, [python, *sys.argv])
    raise InstallError(f"gpuloom needs Python 3.11 or later, and the PATH has only {sys.version.split()[0]}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--venv", type=Path, default=CHECKOUT / ".venv", help="where (default: .venv)")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--dev", action="store_true", help="add what the tests and checks need")
    extent.add_argument("--torch-only", action="store_true", help="leave gpuloom itself out")
    parser.add_argument("--embeddings", action="store_true", help="add what an embedding model needs")
    options = parser.parse_args()
    try:
        if sys.version_info < OLDEST_PYTHON:
            _switch_to_newer_python()
        install(
            options.venv.resolve(),
            dev=options.dev,
            torch_only=options.torch_only,
            embeddings=options.embeddings,
        )
    except (InstallError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
