import json
import subprocess
import sys
import zipfile

import pytest

from tests.support.commands import call_command
from tests.support.daemon import free_port, running_command
from tests.support.installed import add_lookalike_packages, ask_for_the_capital_of_france, outside_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
PACKAGES = ("loaders", "backends", "endpoints", "daemon")


def run(*command):
    subprocess.run(command, env=outside_environment(), check=True)


@pytest.fixture(scope="module")
def wheel(source, scratch):
    # By way of the source distribution, so that one is known to be complete too.
    run(sys.executable, "-m", "build", "--outdir", scratch / "dist", source)
    (wheel,) = (scratch / "dist").glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def programs(source, scratch):
    """An environment that holds torch alone: the rest must come from gpuloom's own requirements."""
    run(sys.executable, source / "scripts/install.py", "--torch-only", "--venv", scratch / "venv")
    return scratch / "venv/bin"


def test_the_wheel_has_the_version_that_the_command_prints(wheel, tmp_path):
    assert call_command(tmp_path, "--version").stdout.split() == wheel.name.split("-")[:2]


def test_the_wheel_holds_the_four_packages_whole_and_nothing_else(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for package in PACKAGES for path in (source / package).rglob("*") if path.is_file())
    assert packed == {str(path.relative_to(source)) for path in files}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_gpuloom_answers_a_chat(origin, source, wheel, programs, smol_folder, tmp_path):
    run(programs / "pip", "uninstall", "--yes", "gpuloom")
    run(programs / "pip", "install", wheel if origin == "wheel" else f"git+{source.as_uri()}")

    port = free_port()
    config = {"network": {"port": port}, "model": {"model_name": str(smol_folder), "max_seq_len": 512}}
    (tmp_path / "config.yml").write_text(json.dumps(config))
    add_lookalike_packages(tmp_path)
    command = [programs / "gpuloom", "serve"]
    with running_command(command, tmp_path, port=port, environment=outside_environment()) as daemon:
        daemon.wait_ready()
        assert "Paris" in ask_for_the_capital_of_france(daemon)
