"""The Docker files, as far as they can be tested without a Docker engine."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest

from tests.support.daemon import CHECKOUT, free_port, running_command
from tests.support.installed import add_lookalike_packages, ask_for_the_capital_of_france, outside_environment

COMPOSE_FILES = ("docker-compose.yml", "docker-compose.cpu.yml")
COMPOSE_VARIABLES = ("TORCH_BUILD", "USER_ID", "HOST_ADDRESS", "HOST_PORT", "CONFIG_DIR")


def instructions(dockerfile_text):
    lines = re.sub(r"^#.*", "", dockerfile_text, flags=re.MULTILINE).replace("\\\n", " ").splitlines()
    return [tuple(line.split(maxsplit=1)) for line in lines if line.strip()]


@pytest.fixture(scope="module")
def compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        if (
            shutil.which(command[0])
            and not subprocess.run([*command, "version"], capture_output=True).returncode
        ):
            break
    else:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Docker Compose")

    def service(file, **variables):
        inherited = {name: value for name, value in os.environ.items() if name not in COMPOSE_VARIABLES}
        arguments = [*command, "--env-file", os.devnull, "-f", file, "config", "--format", "json"]
        output = subprocess.check_output(arguments, cwd=CHECKOUT, env=inherited | variables)
        return json.loads(output)["services"]["gpuloom"]

    return service


@pytest.mark.parametrize("file", COMPOSE_FILES)
def test_compose_publishes_the_port_and_mounts_the_folders_that_the_image_uses(compose, file):
    service = compose(file)
    image = dict(instructions((CHECKOUT / "Dockerfile").read_text()))
    start = json.loads(image["CMD"])
    flags = dict(zip(start[1::2], start[2::2], strict=True))
    mounts = {volume["type"]: volume for volume in service["volumes"]}

    (port,) = service["ports"]
    assert (port["host_ip"], port["published"]) == ("127.0.0.1", "5000")
    assert (flags["--host"], flags["--port"]) == ("0.0.0.0", str(port["target"]))
    assert mounts["bind"]["source"] == str(CHECKOUT)
    assert flags["--config"] == f"{mounts['bind']['target']}/config.yml"
    variables = dict(pair.split("=", 1) for pair in shlex.split(image["ENV"]))
    for name in ("GPULOOM_NETWORK_API_TOKENS_FILE", "TRITON_CACHE_DIR", "HF_HOME"):
        assert Path(variables[name]).parent == Path(mounts["volume"]["target"])
    assert int(service["shm_size"]) >= 1 << 30
    assert image["USER"] not in ("root", "0")


def test_only_the_default_file_asks_for_gpus(compose):
    with_gpus, without = map(compose, COMPOSE_FILES)
    every_gpu = {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
    assert with_gpus["deploy"]["resources"]["reservations"]["devices"] == [every_gpu]
    assert "deploy" not in without
    assert [service["build"]["args"]["TORCH_BUILD"] for service in (with_gpus, without)] == ["pypi", "cpu"]


def test_compose_takes_the_documented_variables(compose, tmp_path):
    values = ("cu126", "1234", "0.0.0.0", "8000", str(tmp_path))
    service = compose("docker-compose.yml", **dict(zip(COMPOSE_VARIABLES, values, strict=True)))
    arguments, (port,) = service["build"]["args"], service["ports"]
    found = (arguments["TORCH_BUILD"], arguments["USER_ID"], port["host_ip"], port["published"])
    assert (*found, service["volumes"][0]["source"]) == values


def test_the_build_context_lets_through_what_the_image_copies():
    copied = {
        name
        for keyword, rest in instructions((CHECKOUT / "Dockerfile").read_text())
        if keyword == "COPY"
        for name in rest.split()[:-1]
    }
    rules = (CHECKOUT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    assert copied == {rule[1:] for rule in rules if rule.startswith("!")}


@pytest.mark.skipif(os.geteuid() != 0, reason="useradd gives the home folder away, which needs root")
@pytest.mark.parametrize("user_id", ["0", "33", "1000"])
def test_the_images_user_may_have_an_id_that_exists(tmp_path, user_id):
    (tmp_path / "etc").mkdir()
    (tmp_path / "var/lib").mkdir(parents=True)
    (tmp_path / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nwww-data:x:33:33::/var/www:/bin/sh\n")
    (tmp_path / "etc/group").write_text("root:x:0:\nwww-data:x:33:\nusers:x:100:\n")
    (command,) = re.findall(r"useradd .*", (CHECKOUT / "Dockerfile").read_text())
    environment = {"USER_ID": user_id, "PATH": "/usr/sbin:/usr/bin"}
    subprocess.run(
        f"{command} --prefix {shlex.quote(str(tmp_path))}", shell=True, env=environment, check=True
    )
    assert f":{user_id}:" in (tmp_path / "etc/passwd").read_text().partition("gpuloom")[2]
    assert (tmp_path / "var/lib/gpuloom").stat().st_uid == int(user_id)


def build_in_folder(dockerfile_text, context):
    """Carry out the instructions, except the one that installs Debian's packages. Returns ENV's result."""
    environment = outside_environment()
    environment["PATH"] = f"{Path(sys.executable).resolve().parent}:{environment['PATH']}"
    for keyword, rest in instructions(dockerfile_text):
        if keyword in ("ARG", "ENV"):
            pairs = (pair.split("=", 1) for pair in shlex.split(rest))
            environment |= {name: Template(value).substitute(environment) for name, value in pairs}
        elif keyword == "COPY":
            *names, destination = shlex.split(rest)
            Path(destination).mkdir(parents=True, exist_ok=True)
            for path in (context / name for name in names):
                if path.is_dir():
                    shutil.copytree(path, destination, dirs_exist_ok=True)
                else:
                    shutil.copy(path, destination)
        elif keyword in ("WORKDIR", "VOLUME"):
            Path(rest).mkdir(parents=True)
        elif keyword == "RUN" and not rest.startswith("apt-get"):
            subprocess.run(rest, shell=True, cwd=context.parent, env=environment, check=True)
    return environment


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_images_commands_install_and_serve(source, scratch, smol_folder):
    # The image's folders move under `scratch`, and its address to a free port on loopback.
    port = free_port()
    text = (source / "Dockerfile").read_text().replace("0.0.0.0", "127.0.0.1").replace("5000", str(port))
    text = re.sub(r"(?<![\w/])/(usr/src|opt|var/lib|config)\b", lambda path: f"{scratch}{path[0]}", text)
    environment = build_in_folder(text, source)
    image = dict(instructions(text))

    folder = Path(image["WORKDIR"])
    model = {"model_name": str(smol_folder), "max_seq_len": 512}
    config = {"network": {"host": "127.0.0.2", "port": free_port()}, "model": model}
    (folder / "config.yml").write_text(json.dumps(config))
    add_lookalike_packages(folder)
    health_check = json.loads(image["HEALTHCHECK"].partition("CMD")[2])

    def is_healthy():
        return subprocess.run(health_check, cwd=folder, env=environment, capture_output=True).returncode == 0

    assert not is_healthy()
    start = json.loads(image["ENTRYPOINT"]) + json.loads(image["CMD"])
    with running_command(start, folder, port=port, environment=environment) as daemon:
        daemon.wait_ready()
        assert is_healthy()
        assert "Paris" in ask_for_the_capital_of_france(daemon)
    assert daemon.keys_file == Path(image["VOLUME"]) / "api_tokens.yml"
    assert daemon.keys_file.exists()
    # Compose mounts the config's folder read-only.
    written = {path.name for path in folder.iterdir()} - {"loaders", "backends", "endpoints", "daemon"}
    assert written == {"config.yml", daemon.log_file.name}
