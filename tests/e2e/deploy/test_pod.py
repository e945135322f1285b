"""A real daemon, started by the image's command, among the files and variables that its pod would have."""

import json
import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import GPULOOM, checkout_environment, free_port, running_command
from tests.support.serving import greedy, model_status, wait_for


def project(folder, files, mode):
    """Writes or updates a volume as the kubelet does: a new folder, then one rename of the link `..data`."""
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    data, fresh = folder / "..data", Path(tempfile.mkdtemp(prefix="..", dir=folder))
    stale = data.resolve() if data.exists() else None
    for name, text in files.items():
        (fresh / name).write_text(text)
        (fresh / name).chmod(mode)
    (folder / "..data_tmp").symlink_to(fresh.name)
    (folder / "..data_tmp").rename(data)
    for name in files:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    if stale:
        shutil.rmtree(stale)
    folder.chmod(0o555)


def without_privileges(command):
    """Root would write to a read-only folder all the same."""
    return ["setpriv", "--bounding-set=-all", "--inh-caps=-all", *command] if os.geteuid() == 0 else command


@pytest.mark.slow
def test_a_daemon_follows_its_config_map_and_secret(manifests, pod, container, image, tmp_path, tiny_folder):
    port = free_port()
    mounts = "|".join(mount["mountPath"] for mount in container["volumeMounts"])

    def moved(text):
        """The pod's folders move under `tmp_path`, and its address to a free port on loopback."""
        text = re.sub(rf"(?<![\w/])({mounts})\b", lambda path: f"{tmp_path}{path[0]}", text)
        return {"0.0.0.0": "127.0.0.1", "5000": str(port)}.get(text, text)

    def set_config(**model):
        config["model"] |= model
        project(tmp_path / "config", {"config.yml": yaml.safe_dump(config)}, 0o444)

    def set_keys(api_key):
        text = yaml.safe_dump({"api_key": api_key, "admin_key": "for-admins"})
        secret = next(volume["secret"] for volume in pod["volumes"] if "secret" in volume)
        project(tmp_path / "keys", {"api_tokens.yml": text}, secret["defaultMode"])

    def get(path, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.get(daemon.url + path, headers=headers, trust_env=False, timeout=60)

    def probes():
        paths = (
            container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")
        )
        return [get(path).status_code for path in paths]

    shutil.copytree(tiny_folder, tmp_path / "models/tiny")
    config = yaml.safe_load(moved(manifests["ConfigMap"]["data"]["config.yml"]))
    set_config(model_name="tiny")
    set_keys("first")
    variables = dict(pair.split("=", 1) for pair in shlex.split(image["ENV"]) if "$" not in pair)
    variables |= {each["name"]: each["value"] for each in container["env"] if "value" in each}
    environment = checkout_environment() | {name: moved(value) for name, value in variables.items()}
    command = without_privileges([*GPULOOM, *map(moved, json.loads(image["CMD"]))])

    with running_command(command, tmp_path, port=port, environment=environment) as daemon:
        daemon.wait_listening()
        assert probes() == [200, 200, 503], "a pod that loads is left alive, and is sent nothing"
        daemon.wait_ready()
        assert probes() == [200, 200, 200]
        workers = [worker["pid"] for worker in model_status(daemon)["workers"]]

        annotations = manifests["Deployment"]["spec"]["template"]["metadata"]["annotations"]
        assert moved(annotations["prometheus.io/port"]) == str(port)
        scraped = text_string_to_metric_families(get(annotations["prometheus.io/path"]).text)
        (metric,) = manifests["HorizontalPodAutoscaler"]["spec"]["metrics"]
        (queue,) = (family for family in scraped if family.name == metric["pods"]["metric"]["name"])
        assert (queue.type, [sample.value for sample in queue.samples]) == ("gauge", [0])

        # Twice, since the first swap removes the folder that the links led to at start-up.
        for old_key, name in (("first", "second"), ("second", "third")):
            set_config(aliases=[name])
            set_keys(name)
            wait_for(lambda name=name: model_status(daemon)["aliases"] == [name])
            wait_for(lambda name=name: get("/v1/models", name).status_code == 200)
            assert get("/v1/models", old_key).status_code == 401

        set_config(max_seq_length=1)
        assert "max_seq_length" in wait_for(lambda: daemon.status()["config"]["error"])
        assert probes() == [200, 200, 200]
        assert greedy(daemon, [5, 6, 7], 4, "third")["finish_reason"] == "length"
        assert [worker["pid"] for worker in model_status(daemon)["workers"]] == workers
    assert daemon.process.returncode == 0
