import shutil
import socket
import subprocess
import sys

import httpx
import pytest

from tests.support.daemon import checkout_environment
from tests.support.hub import SHARDS, content_of, hub_environment
from tests.support.serving import wait_for

TOKEN = "hf_NotARealToken123"
DOWNLOAD = """
import asyncio, pathlib
from loaders.sources.download import DownloadRequest, download_repository
asyncio.run(download_repository(DownloadRequest("owner/endless"), pathlib.Path("models/endless").absolute()))
"""


@pytest.fixture
def nothing_is_left(daemon, home, hub):
    before = set(home.glob("*/*"))
    processes = daemon.child_processes()
    yield
    wait_for(lambda: not hub.dripping.is_set())
    wait_for(lambda: {path for path in home.glob("*/*") if path.parent.name != "hub"} <= before)
    assert daemon.child_processes() == processes


def test_the_chosen_files_arrive_under_the_final_name(daemon, admin, home, hub):
    body = {"repo_id": "owner/sharded", "repo_type": "lora", "token": TOKEN, "folder_name": ""}
    body |= {"include": ["*.safetensors", "onnx/*"], "exclude": ["consolidated*", ""]}
    folder = home / "loras/sharded"
    assert admin.post("/v1/download", json=body).json() == {"download_path": str(folder), "warnings": []}
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert files == {name: content_of(name) for name in (*SHARDS, "onnx/model.onnx")}
    assert not list(home.glob(".*")) + list(home.glob("loras/.*"))
    assert f"Bearer {TOKEN}" in hub.credentials
    assert TOKEN not in daemon.log()


def test_a_model_that_cannot_be_served_arrives_with_a_warning(daemon, admin, home):
    reply = admin.post("/v1/download", json={"repo_id": "owner/only-gguf"}).json()
    (warning,) = reply["warnings"]
    assert "model.gguf is cut short" in warning and warning in daemon.log()
    assert (home / "models/only-gguf/Q4_K_M/model.gguf").is_file()
    shutil.rmtree(home / "models/only-gguf")


@pytest.mark.usefixtures("nothing_is_left")
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"folder_name": "first"}, "exists already"),
        ({"folder_name": "not-a-model"}, "exists already"),
        ({"folder_name": "../escaped"}, "plain name"),
        ({"folder_name": "{home}/escaped"}, "plain name"),
        ({"folder_name": "x" * 300}, "too long"),
        ({"repo_id": "owner/.."}, "owner/name"),
        ({"token": TOKEN + "\nx"}, "Copy it again"),
        ({"repo_id": "owner/missing", "folder_name": "new/deep"}, "no such repository"),
        ({"repo_id": "owner/broken"}, "owner/broken could not be downloaded"),
        ({"include": ["*.nothing"]}, "none of its files"),
        ({"repo_id": "owner/endless", "timeout": 2}, "timeout of 2 s"),
    ],
)
def test_a_download_that_fails_says_why_and_leaves_nothing(daemon, admin, home, body, reason):
    body = {"repo_id": "owner/gguf", "token": TOKEN, **body}
    reply = admin.post(
        "/v1/download", json=body | {"folder_name": body.get("folder_name", "").format(home=home)}
    )
    assert reply.status_code == 400
    assert reason in reply.json()["detail"]
    assert TOKEN not in reply.text + daemon.log()


@pytest.mark.usefixtures("nothing_is_left")
def test_a_disconnect_stops_the_transfer(daemon, home, hub):
    body = b'{"repo_id": "owner/endless"}'
    head = f"POST /v1/download HTTP/1.1\r\nHost: 127.0.0.1\r\nx-admin-key: {daemon.admin_key}\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(daemon.url).port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        assert hub.dripping.wait(30)
        wait_for(lambda: any(home.glob("models/.download-*/files/config.json")))
        assert not (home / "models/endless").exists()
        assert all("download" not in card["id"] for card in daemon.request("/v1/models")["data"])


def test_the_transfer_ends_and_cleans_up_when_its_parent_is_killed(hub, tmp_path):
    (tmp_path / "models").mkdir()
    environment = checkout_environment() | hub_environment(hub, tmp_path / "hub")
    with subprocess.Popen([sys.executable, "-c", DOWNLOAD], cwd=tmp_path, env=environment) as parent:
        try:
            assert hub.dripping.wait(30)
            wait_for(lambda: len(list(tmp_path.glob("models/.download-*/files/*.json"))) == 2)
        finally:
            parent.kill()
    wait_for(lambda: not hub.dripping.is_set() and not any((tmp_path / "models").iterdir()))
