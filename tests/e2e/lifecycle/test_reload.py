"""Saving the files of a daemon that serves."""

import os
import shutil
import signal
import time

import httpx
import pytest

from tests.support.daemon import running_daemon
from tests.support.live import config_file, config_text, pids, refusal, save
from tests.support.serving import model_status, virtual_cpus, wait_for

PICK_UP_S = 2


@pytest.fixture(scope="module")
def config(model_dir):
    def build(sections=None, **model):
        base = {"hardware": virtual_cpus(1), "model": {"model_dir": model_dir, "model_name": "a", **model}}
        return base | (sections or {})

    return build


@pytest.fixture(scope="module")
def started(tmp_path_factory, config):
    with running_daemon(tmp_path_factory.mktemp("reload"), config()) as daemon:
        yield daemon, pids(daemon)


@pytest.fixture
def daemon(started, config, ask):
    """No test in this file may restart the model's worker."""
    daemon, workers = started
    yield daemon
    config_file(daemon).unlink(missing_ok=True)
    assert save(daemon, config()) is None
    assert pids(daemon) == workers and ask(daemon) == "a"


def in_place(path, text):
    path.write_text(text)


def in_place_with_the_old_time(path, text):
    status = path.stat()
    path.write_text(text)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def by_rename(path, text):
    path.with_name("new.tmp").write_text(text)
    path.with_name("new.tmp").rename(path)


def as_vim_does(path, text):
    path.rename(path.with_name("config.yml~"))
    path.write_text(text)
    path.chmod(0o644)


def by_copying(path, text):
    path.with_name("new.tmp").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    shutil.copy2(path.with_name("new.tmp"), path)


def in_two_halves(path, text):
    with path.open("w") as file:
        file.write(text[: text.index("model:")])
        file.flush()
        time.sleep(1)
        file.write(text[text.index("model:") :])


def as_kubernetes_does(path, text):
    """The file is a link through a link to a folder, and only the middle one is swapped."""
    for version, content in (("..first", path.read_text()), ("..second", text)):
        (path.parent / version).mkdir()
        (path.parent / version / path.name).write_text(content)
        path.with_name("..new").symlink_to(version)
        path.with_name("..new").rename(path.with_name("..data"))
        if version == "..first":
            path.with_name("link").symlink_to(f"..data/{path.name}")
            path.with_name("link").rename(path)
            time.sleep(1)


def behind_a_link_to_another_folder(path, text):
    (target := path.parent / "elsewhere" / "real.yml").parent.mkdir()
    shutil.copy(path, target)
    path.with_name("link").symlink_to(target)
    path.with_name("link").rename(path)
    time.sleep(1)
    by_rename(target, text)


@pytest.mark.parametrize(
    "way",
    [
        in_place,
        in_place_with_the_old_time,
        by_rename,
        as_vim_does,
        by_copying,
        in_two_halves,
        as_kubernetes_does,
        behind_a_link_to_another_folder,
    ],
)
def test_each_way_of_saving_is_noticed(daemon, config, way):
    errors_before = daemon.log().count("ERROR")
    way(config_file(daemon), config_text(daemon, config(aliases=[way.__name__])))
    saved_s = time.monotonic()
    wait_for(lambda: model_status(daemon)["aliases"] == [way.__name__], PICK_UP_S)
    print(f"{way.__name__}: {time.monotonic() - saved_s:.2f} s")
    assert daemon.log().count("ERROR") == errors_before


@pytest.mark.parametrize(
    ("edit", "error"),
    [
        ("model: [", "config.yml, line 1"),
        ("", "is empty"),
        ("# nothing\n---\n", "is empty"),
        ({"max_seq_length": 5}, "did you mean max_seq_len"),
        ({"cache_size": 10**7}, "does not fit"),
        ({"model_name": "absent"}, "There is no model folder"),
        ({"prompt_template": "absent"}, "no such template"),
        ({"gpus": [3]}, "not a device here"),
    ],
    ids=str,
)
def test_a_bad_file_changes_nothing(daemon, config, edit, error):
    if isinstance(edit, dict):
        edit = config({"network": {"disable_auth": True}}, aliases=["new"], **edit)
    assert error in save(daemon, edit) and error in daemon.log()
    assert model_status(daemon)["aliases"] == [] and daemon.request("/ready") == {"ready": True}
    status, body = refusal(lambda: daemon.request("/v1/config/reload", {}))
    assert status == 400 and error in body


def test_a_file_that_is_cut_off_or_gone_changes_nothing(daemon):
    text = config_file(daemon).read_text()
    assert "looks cut off" in save(daemon, text[: text.index("model:")])
    config_file(daemon).unlink()
    wait_for(lambda: "is gone" in daemon.status()["config"]["error"], PICK_UP_S)


def test_the_port_waits_for_a_restart_and_the_rest_applies(daemon, config):
    sections = {"network": {"port": 1}, "logging": {"log_requests": True}}
    assert save(daemon, config(sections)) is None
    assert daemon.status()["config"]["restart_needed"] == ["network.port"]
    assert "A restart is needed for network.port" in daemon.log()
    wait_for(lambda: "GET '/v1/status'" in daemon.log())


def test_sighup_reloads(daemon):
    before = daemon.log().count("The config is in force")
    daemon.process.send_signal(signal.SIGHUP)
    wait_for(lambda: daemon.log().count("The config is in force") > before)


def test_a_template_follows_its_file_and_a_broken_one_is_not_taken(daemon, config):
    def rendered():
        tokens = daemon.request("/v1/token/encode", {"text": [{"role": "user", "content": "hi"}]})["tokens"]
        return daemon.request("/v1/token/decode", {"tokens": tokens})["text"]

    (template := config_file(daemon).parent / "templates" / "own.jinja").parent.mkdir()
    template.write_text("one {{ mood }}")
    assert save(daemon, config(prompt_template="own", template_vars_default={"mood": "calm"})) is None
    assert "one calm" in rendered()
    template.write_text("two {{ mood }}")
    wait_for(lambda: "two calm" in rendered(), PICK_UP_S)
    template.write_text("{% three")
    wait_for(lambda: "does not compile" in (daemon.status()["config"]["error"] or ""), PICK_UP_S)
    assert "two calm" in rendered()


def test_a_preset_follows_the_config_and_its_file(daemon, config):
    def tokens():
        body = {"prompt": [5], "ignore_eos": True}
        return daemon.request("/v1/completions", body)["usage"]["completion_tokens"]

    (preset := config_file(daemon).parent / "sampler_overrides" / "short.yml").parent.mkdir()
    preset.write_text("max_tokens: {override: 3}")
    assert save(daemon, config({"sampling": {"override_preset": "short"}})) is None and tokens() == 3
    preset.write_text("max_tokens: {override: 4}")
    wait_for(lambda: tokens() == 4, PICK_UP_S)


def test_keys_follow_their_file_and_a_bad_edit_keeps_them(daemon):
    old = daemon.keys_file.read_text()
    by_rename(daemon.keys_file, "api_key: new-api-key\nadmin_key: new-admin-key\n")
    wait_for(lambda: "The keys were read again" in daemon.log(), PICK_UP_S)
    assert daemon.status()
    in_place(daemon.keys_file, old + "oops: 1\n")
    wait_for(lambda: "The keys stay as they were" in daemon.log(), PICK_UP_S)
    assert refusal(daemon.status)[0] == 401
    headers = {"x-admin-key": "new-admin-key"}
    with httpx.Client(base_url=daemon.url, headers=headers, trust_env=False) as admin:
        errors = admin.post("/v1/config/reload").json()["file_errors"]
        assert "line 3" in errors["api_tokens.yml"]
        assert admin.get("/v1/status").json()["config"]["file_errors"] == errors
    in_place(daemon.keys_file, old)
    wait_for(lambda: daemon.log().count("The keys were read again") == 2, PICK_UP_S)
    assert "new-admin-key" not in daemon.log() and daemon.status()["config"]["file_errors"] == {}
