import json
import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from backends.protocol.requests import Logprobs
from backends.serving import launcher
from daemon.cli.doctor import self_test
from daemon.cli.doctor.sample_model import TOLERANCE, SampleModel, Split, Token, compare
from daemon.cli.doctor.self_test import describe_software, run_self_test, without_folders
from loaders.devices.description import describe_machine
from loaders.devices.device import GIB, Device
from loaders.settings.hardware import HardwareSettings
from loaders.version import VERSION
from tests.support.commands import call_command
from tests.support.daemon import free_port
from tests.support.fork_server import fork_child
from tests.support.serving import virtual_cpus, with_faults


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    def start_child(*arguments):
        children.append(fork_child(*arguments))
        return children[-1]

    def doctor(hardware, *options, environment=None):
        config = {"hardware": hardware, "network": {"port": free_port()}, "model": {"model_name": "private"}}
        (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
        scratch.mkdir()
        done = call_command(
            tmp_path, "doctor", "--self-test", "--timeout=200", *options, environment=environment
        )
        assert not any(scratch.iterdir()) and None not in [child.wait(0) for child in children]
        return done

    children, scratch = [], tmp_path / "scratch"
    monkeypatch.setattr(launcher, "start_child", start_child)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    return doctor


def runs_of(done):
    findings = json.loads(done.stdout)["findings"]
    return {(own["check"], own["details"]["route"]): own for own in findings if "tp_size" in own["details"]}


def test_four_devices_pass_every_way_in_a_report_that_can_be_published(doctor, tmp_path):
    done = doctor(virtual_cpus(1, 1, 2, 1))
    assert done.returncode == 0, done.stdout
    runs = re.findall(
        r"^ok +(\w+) +On devices 0 to 3(?:, over (\w+))?: (\d+) tokens match", done.stdout, re.M
    )
    assert runs == [
        ("replicas", "", "192"),
        ("both", "gloo", "64"),
        ("both", "host", "64"),
        ("tensor", "gloo", "64"),
        ("pipeline", "gloo", "64"),
    ]
    for fact in (f"gpuloom {VERSION}", "torch", "device 3", "topology", "GB/s", "The self-test passed"):
        assert fact in done.stdout
    for secret in (str(tmp_path), sys.prefix, "private"):
        assert secret not in done.stdout


def test_one_wrong_value_that_the_set_up_checks_miss_fails_only_its_transport(doctor):
    faults = with_faults(direct_collective_once_verified="one wrong value")
    done = doctor(virtual_cpus(1, 1), "--json", environment=faults)
    runs = runs_of(done)
    failed = {key for key, finding in runs.items() if finding["level"] == "error"}
    assert (done.returncode, len(runs), failed) == (1, 5, {("tensor", "gloo"), ("pipeline", "gloo")})
    assert all("as on device 0 alone" in runs[key]["text"] for key in failed)


@pytest.mark.slow
def test_a_transport_that_fails_its_set_up_is_reported_and_not_replaced(doctor):
    hardware = virtual_cpus(1, 1, link_route="host")
    done = doctor(hardware, "--json", environment=with_faults(host_collective="zeros"))
    runs = runs_of(done)
    assert done.returncode == 1 and list(runs) == [
        ("replicas", None),
        ("tensor", "host"),
        ("pipeline", "host"),
    ]
    assert "group set-up failed on device" in runs["tensor", "host"]["text"]


@pytest.mark.slow
def test_one_device_is_run_but_not_called_compared(doctor):
    done = doctor(virtual_cpus(1))
    assert done.returncode == 0 and "nothing was split or compared" in done.stdout
    assert "the model runs" in done.stdout and "tokens match" not in done.stdout


def test_an_invalid_config_is_not_quoted(doctor):
    done = doctor({"link_route": "hunter2"})
    assert done.returncode == 1 and "hunter2" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("has_daemon", "free_gib", "opened", "level"),
    [(True, [24, 24], [], "error"), (False, [11, 23, 1], [1], "warning"), (False, [1], [], "error")],
)
def test_cards_in_use_are_never_opened(tmp_path, monkeypatch, has_daemon, free_gib, opened, level):
    def check_torch(devices, *_):
        seen.extend(device.index for device in devices)
        yield from ()
        return []

    seen = []
    cards = [
        Device(index=index, kind="cuda", name="card", total_bytes=24 * GIB, free_bytes=free * GIB)
        for index, free in enumerate(free_gib)
    ]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(self_test, "find_daemon", lambda *_: ([], SimpleNamespace() if has_daemon else None))
    monkeypatch.setattr(self_test, "find_devices", lambda *_: ([], cards))
    monkeypatch.setattr(self_test, "check_torch", check_torch)
    levels = [finding.level for finding in run_self_test(None, 1) if finding.check == "self-test"]
    assert (seen, levels) == (opened, [level])


@pytest.mark.parametrize("gpus", ["2.5,2.5", "4x2.5", "2x3090,1x3060", "H100,T4,4090,A10G,L4", "8xH100"])
def test_every_split_is_planned_as_asked_in_little_memory(tmp_path, gpus):
    devices = describe_machine(gpus)
    model, count = SampleModel(tmp_path, devices, HardwareSettings()), len(devices)
    for degrees in ((count, 1, 1), (1, count, 1), (1, 1, count), (1, 2, count // 2)):
        replicas = model.plan(Split("any", *degrees)).plan.replicas
        assert {(len(replicas), replica.pp_size, replica.tp_size) for replica in replicas} == {degrees}
        assert max(shard.planned_bytes for replica in replicas for shard in replica.shards) < 2.5 * GIB


def token(*top):
    return Token(top[0][0], Logprobs(top[0][1], list(top)))


CLEAR, TIED = token((1, -1.0), (2, -2.0)), token((1, -1.0), (2, -1.001))


@pytest.mark.parametrize(
    ("first", "expected_first", "num_tokens", "is_mismatch"),
    [
        (token((1, -1 - TOLERANCE / 2)), CLEAR, 1, True),  # It goes on to the second token, which is wrong.
        (token((2, -1.0)), TIED, 1, False),
        (token((2, -1.0)), CLEAR, 0, True),
        (token((3, -1.0)), TIED, 0, True),
        (token((1, -1 - 2 * TOLERANCE)), CLEAR, 0, True),
        (token((1, math.nan)), CLEAR, 0, True),
    ],
)
def test_only_rounding_is_forgiven(first, expected_first, num_tokens, is_mismatch):
    comparison = compare([[first, token((9, -3.0))]], [[expected_first, CLEAR]])
    assert (comparison.num_tokens, bool(comparison.mismatch)) == (num_tokens, is_mismatch)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("C compiler /home/ann lee/env/bin/gcc; fine", "C compiler .../gcc; fine"),
        ("cannot write '/scratch/ann/cache/x.so'.", "cannot write '.../x.so'."),
        ("no room in /home/ann lee.", "no room in ~."),
        (
            "/dev/shm has 1 GiB, and 8 GB/s in docs/links.md",
            "/dev/shm has 1 GiB, and 8 GB/s in docs/links.md",
        ),
    ],
)
def test_folders_are_left_out(monkeypatch, text, expected):
    monkeypatch.setattr(Path, "home", lambda: Path("/home/ann lee"))
    assert without_folders(text) == expected


def test_only_plain_values_of_relevant_variables_are_shown():
    environment = {"NCCL_P2P_LEVEL": "NVL", "NCCL_COMM_ID": "annsbox:1234", "HF_TOKEN": "123"}
    environment["PYTORCH_ALLOC_CONF"] = "expandable_segments:False"
    assert describe_software(environment).text.splitlines()[1:] == [
        "NCCL_COMM_ID is set.",
        "NCCL_P2P_LEVEL=NVL",
        "PYTORCH_ALLOC_CONF=expandable_segments:False",
    ]
