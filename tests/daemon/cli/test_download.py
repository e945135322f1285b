import signal

import pytest

from tests.support.commands import call_command, run_command, started_command
from tests.support.hub import SHARDS, content_of, hub_environment, running_hub

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hub():
    with running_hub() as server:
        yield server


@pytest.fixture
def environment(hub, tmp_path_factory):
    return hub_environment(hub, tmp_path_factory.mktemp("hub"))


def test_the_chosen_files_arrive_with_progress(tmp_path, hub, environment):
    (tmp_path / "other.yml").write_text("lora: {lora_dir: adapters}")
    flags = "--config other.yml --repo-type lora --folder-name mine --revision main --token hf_Made_up"
    flags += " --include *.safetensors --include config.json --exclude consolidated*"
    done = call_command(tmp_path, "download", "owner/sharded", *flags.split(), environment=environment)
    folder = tmp_path / "adapters/mine"
    assert done.stdout == f"{folder}\n"
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert files == {name: content_of(name) for name in (*SHARDS, "config.json")}
    assert "(100%)" in done.stderr
    assert "Bearer hf_Made_up" in hub.credentials


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [(["owner/missing"], "no such repository"), (["owner/gguf", "--folder-name", "../out"], "plain name")],
)
def test_a_failure_says_why_and_leaves_nothing(tmp_path, environment, arguments, reason):
    done = run_command(tmp_path, "download", *arguments, environment=environment)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert reason in done.stderr


def test_ctrl_c_leaves_nothing(tmp_path, hub, environment):
    with started_command(tmp_path, "download", "owner/endless", environment=environment) as process:
        try:
            assert hub.dripping.wait(120)
            assert "KiB" in process.stderr.readline()
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert list(tmp_path.iterdir()) == []
