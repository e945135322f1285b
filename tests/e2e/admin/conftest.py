import json
import shutil

import httpx
import pytest

from tests.support.daemon import running_daemon
from tests.support.hub import hub_environment, running_hub


@pytest.fixture(scope="session")
def hub():
    with running_hub() as server:
        yield server


@pytest.fixture(scope="package")
def home(tiny_folder, tmp_path_factory):
    """A TabbyAPI user's folder. `first` and `second` are links to one model, and `tuned` has its own file."""
    home = tmp_path_factory.mktemp("admin")
    for name in ("models/not-a-model", "models/team", "templates", "sampler_overrides"):
        (home / name).mkdir(parents=True)
    for name in ("models/first", "models/second", "models/team/nested", "outside"):
        (home / name).symlink_to(tiny_folder)
    shutil.copytree(tiny_folder, home / "models/tuned")
    (home / "models/tuned/tabby_config.yml").write_text("max_seq_len: 128\n")
    shutil.copytree(tiny_folder, home / "models/damaged", ignore=shutil.ignore_patterns("*.safetensors"))
    (home / "templates/plain.jinja").write_text("{% for m in messages %}{{ m.content }}{{ end }}{% endfor %}")
    (home / "templates/broken.jinja").write_text("{% for %}")
    (home / "outside.jinja").write_text("outside")
    (home / "sampler_overrides/short.yml").write_text("max_tokens: {override: 3}\n")
    return home


@pytest.fixture(scope="package")
def daemon(home, hub):
    model = {"model_name": "first", "max_seq_len": 256, "cache_size": 1024, "max_batch_size": 4}
    config = {
        "logging": {"log_requests": True},
        "model": model | {"inline_model_loading": True, "use_dummy_models": True},
    }
    environment = {"OMP_NUM_THREADS": "1", **hub_environment(hub, home / "hub")}
    with running_daemon(home, config, environment=environment) as daemon:
        yield daemon


def connect(daemon, key):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.Client(base_url=daemon.url, headers=headers, timeout=120, trust_env=False)


@pytest.fixture(scope="package")
def admin(daemon):
    with connect(daemon, daemon.admin_key) as client:
        yield client


@pytest.fixture(scope="package")
def user(daemon):
    with connect(daemon, daemon.api_key) as client:
        yield client


@pytest.fixture(scope="package")
def load(admin):
    """Loads a model, and returns its progress events."""

    def load(model_name, **fields):
        reply = admin.post("/v1/model/load", json={"model_name": model_name, **fields}).raise_for_status()
        assert reply.headers["content-type"].startswith("text/event-stream")
        return [json.loads(line[5:]) for line in reply.text.splitlines() if line.startswith("data:")]

    return load


@pytest.fixture
def first(load):
    """Makes `first` the only model. This costs nothing if it already is."""
    assert load("first")[-1]["status"] == "finished"
