import os
import subprocess
import sys

import pytest
import torch

from backends.errors import WorkerError
from backends.protocol.environment import ALLOCATOR_VARIABLES, worker_environment
from backends.protocol.transport import NCCL_DIRECT, NCCL_SOCKETS
from backends.worker.device import open_device, require_cuda
from loaders.devices.device import Device


def card(index, uuid):
    return Device(index=index, kind="cuda", name="A10G", total_bytes=1, free_bytes=1, uuid=uuid)


def test_a_worker_sees_its_own_card_first_and_only_its_replicas_others():
    peers = [card(1, "GPU-b"), card(2, "GPU-c"), card(3, "GPU-d")]
    inherited = {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "NCCL_P2P_DISABLE": "0", "NCCL_SOCKET_IFNAME": "eth0"}
    environment = worker_environment(peers[1], peers, NCCL_SOCKETS, inherited)
    assert environment["CUDA_VISIBLE_DEVICES"] == "GPU-c,GPU-b,GPU-d"
    assert (environment["NCCL_P2P_DISABLE"], environment["NCCL_SHM_DISABLE"]) == ("1", "1")
    assert environment["NCCL_SOCKET_IFNAME"] == "lo" and "NCCL_HOSTID" not in environment


def test_ranks_on_one_card_pose_as_separate_hosts():
    peers = [card(0, "GPU-a"), card(1, "GPU-a")]
    first, second = (worker_environment(own, peers, NCCL_DIRECT, {}) for own in peers)
    assert first["CUDA_VISIBLE_DEVICES"] == second["CUDA_VISIBLE_DEVICES"] == "GPU-a"
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"]


def test_cumem_host_buffers_are_off_unless_the_user_asks_for_them():
    peers, name = [card(0, "GPU-a"), card(1, "GPU-b")], "NCCL_CUMEM_HOST_ENABLE"
    assert worker_environment(peers[0], peers, NCCL_DIRECT, {})[name] == "0"
    assert worker_environment(peers[0], peers, NCCL_DIRECT, {name: "1"})[name] == "1"


@pytest.mark.parametrize(
    ("kernel", "inherited", "expected"),
    [
        ("6.8.0-generic", {}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        ("6.6.87.2-microsoft-standard-WSL2", {}, {}),
        *(("6.8.0-generic", *[{name: "expandable_segments:False"}] * 2) for name in ALLOCATOR_VARIABLES),
    ],
)
def test_expandable_segments_yield_to_wsl2_and_to_either_variable(monkeypatch, kernel, inherited, expected):
    monkeypatch.setattr("platform.release", lambda: kernel)
    environment = worker_environment(card(0, "GPU-a"), [], None, inherited)
    assert {name: value for name, value in environment.items() if name.endswith("ALLOC_CONF")} == expected


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_gpu_that_refuses_expandable_segments_goes_on_without(monkeypatch, caplog, is_broken):
    settings = ["expandable_segments:True"]

    def allocate(size, device):
        if is_broken or settings[-1] != "expandable_segments:False":
            raise RuntimeError("CUDA driver error: operation not supported")
        return torch.zeros(size)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", allocate)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings.append)
    if is_broken:
        with pytest.raises(WorkerError, match="cannot use this GPU"):
            require_cuda()
    else:
        require_cuda()
    assert ("refuses expandable segments" in caplog.text) != is_broken


def test_torch_takes_its_choice_of_blas_from_the_environment():
    own = card(0, "GPU-a")
    code = "import torch; print(torch.backends.cuda.preferred_blas_library().name)"
    environment = worker_environment(own, [own], None, os.environ)
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"Cublaslt\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_gpu_that_torch_cannot_use_is_an_error_with_the_remedy():
    with pytest.raises(WorkerError, match=r"CUDA (12 )?build \(docs/install.md\)"):
        open_device(card(0, "GPU-a"))
