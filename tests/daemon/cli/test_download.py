import os
import pty
import signal
import subprocess

import pytest

from tests.support.commands import call_command, run_command, started_command
from tests.support.daemon import GPULOOM, checkout_environment
from tests.support.hub import (
    REPOSITORIES,
    SHARDS,
    content_of,
    hub_environment,
    model_files,
    running_hub,
    weights_fetched,
)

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


def test_a_typo_in_the_config_is_shown_and_does_not_stop_a_download(tmp_path, environment):
    (tmp_path / "config.yml").write_text("model: {model_dir: mine, max_seq_length: 1}")
    done = call_command(tmp_path, "download", "owner/sharded", environment=environment)
    assert done.stdout == f"{tmp_path / 'mine/sharded'}\n"
    assert "warning: config.yml, line 1: model.max_seq_length: unknown key" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [(["owner/missing"], "no such repository"), (["owner/gguf", "--folder-name", "../out"], "plain name")],
)
def test_a_failure_says_why_and_leaves_nothing(tmp_path, environment, arguments, reason):
    done = run_command(tmp_path, "download", *arguments, environment=environment)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert reason in done.stderr


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        (["owner/unknown"], "cannot serve owner/unknown. config.json: gpuloom cannot run model_type 'mamba'"),
        (
            ["owner/both", "--include=*.gguf"],
            "cannot serve owner/both. owner/both/model.gguf is a file, but not",
        ),
        (["owner/both"], None),
        (["owner/embedder"], None),
        (["owner/reranker"], None),
        (["owner/unknown", "--repo-type=lora"], None),
    ],
)
def test_a_program_gets_any_repository_and_a_warning_if_it_cannot_be_served(
    tmp_path, environment, monkeypatch, arguments, warning
):
    monkeypatch.setitem(REPOSITORIES, "owner/both", model_files() | {"model.gguf": b"weights"})
    monkeypatch.setitem(
        REPOSITORIES, "owner/embedder", model_files(model_type="bert") | {"modules.json": b"[]"}
    )
    classifier = {"architectures": ["BertForSequenceClassification"], "num_labels": 1}
    monkeypatch.setitem(REPOSITORIES, "owner/reranker", model_files(model_type="bert", **classifier))
    done = call_command(tmp_path, "download", *arguments, environment=environment)
    assert done.returncode == 0
    assert any((tmp_path / done.stdout.strip()).glob("model.*"))
    assert done.stderr.startswith(f"warning: gpuloom {warning}") if warning else "warning" not in done.stderr


@pytest.mark.parametrize(("answer", "status"), [(b"n\n", 1), (b"\n", 0)])
def test_a_person_is_asked_before_any_weights_are_fetched(tmp_path, hub, environment, answer, status):
    hub.fetched.clear()
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        [*GPULOOM, "download", "owner/unknown"],
        cwd=tmp_path,
        env=checkout_environment() | environment,
        preexec_fn=lambda: os.login_tty(terminal),
    ) as process:
        os.close(terminal)
        shown = b""
        while b"[Y/n]" not in shown:
            shown += os.read(keyboard, 4096)
        assert hub.fetched == ["config.json"]
        os.write(keyboard, answer)
    os.close(keyboard)
    assert process.returncode == status
    assert weights_fetched(hub) == ["model.safetensors"] * (status == 0)
    assert any(tmp_path.iterdir()) == (status == 0)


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
