"""`gpuloom serve` refuses a hub id before it fetches any weights. No worker is started."""

import json
import subprocess
import sys

import pytest

from tests.support.daemon import checkout_environment
from tests.support.hub import REPOSITORIES, UNSERVABLE, hub_environment, running_hub, weights_fetched
from tests.support.serving import virtual_cpus

# The hub client reads its variables on import, so one new interpreter prepares a start-up for each line.
PREPARE = """
import asyncio, json, pathlib, sys
from backends.serving.launcher import ProcessLauncher
from daemon.config.load import load_config
from daemon.reconciler.preparation import Change
from daemon.reconciler.reconciler import Reconciler
from loaders.errors import GpuloomError
for line in sys.stdin:
    (path := pathlib.Path("config.yml")).write_text(line)
    loaded = load_config(path)
    try:
        target = asyncio.run(Reconciler(loaded, ProcessLauncher()).prepare(Change.reload(loaded)))
        print(json.dumps(" ".join(["prepared", *target.desired.loaded.warnings])), flush=True)
    except GpuloomError as error:
        print(json.dumps(str(error)), flush=True)
"""


@pytest.fixture(scope="module")
def hub():
    with running_hub() as server:
        yield server


@pytest.fixture(scope="module")
def prepare(hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    environment = {
        name: value for name, value in checkout_environment().items() if not name.startswith("HF_")
    }
    environment |= hub_environment(hub, folder / "hub")

    def prepare(name, **sections):
        hub.fetched.clear()
        config = {"hardware": virtual_cpus(1), "model": {"model_name": name}, **sections}
        print(json.dumps(config), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PREPARE], env=environment, cwd=folder, **pipes) as process:
        yield prepare


@pytest.mark.parametrize("name", UNSERVABLE)
def test_a_model_that_cannot_run_is_refused_each_time(hub, prepare, name):
    for _ in range(2):  # The first attempt leaves files in the hub's cache.
        assert UNSERVABLE[name][1] in prepare(name)
        assert weights_fetched(hub) == []


def test_a_model_that_does_not_fit_is_refused(hub, prepare):
    assert "does not fit, so no weights were downloaded" in prepare("owner/large")
    assert hub.fetched == ["config.json"]


def test_a_model_that_fits_is_fetched_without_a_draft_that_cannot_run(hub, prepare, tiny_folder, monkeypatch):
    files = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
    monkeypatch.setitem(REPOSITORIES, "owner/tiny", files)
    answer = prepare("owner/tiny", draft_model={"draft_model_name": "owner/unknown"})
    assert answer.startswith("prepared Serving tiny without draft_model_name") and "mamba" in answer
    assert sorted(weights_fetched(hub)) == sorted(path.name for path in tiny_folder.glob("*.safetensors"))
