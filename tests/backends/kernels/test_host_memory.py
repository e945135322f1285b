"""Host buffers, with a stand-in for the CUDA runtime where the test is about pinning."""

import resource
from types import SimpleNamespace

import pytest
import torch

from backends.errors import WorkerError
from backends.kernels.host_memory import host_buffer

GPU = torch.device("cuda")


def pretend_runtime(monkeypatch, status):
    pinned = {}

    def register(address, size, flags):
        pinned[address] = size
        return status

    runtime = SimpleNamespace(
        cudaHostRegister=register, cudaHostUnregister=pinned.pop, cudaGetErrorString=lambda _: "out of memory"
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    return pinned


def test_memory_stays_pinned_until_its_last_view_is_freed(monkeypatch):
    pinned = pretend_runtime(monkeypatch, 0)
    view = host_buffer(5000, GPU)[8:].view(torch.int32)
    assert pinned == {view.data_ptr() - 8: 5000} and not view.any()
    del view
    assert not pinned


@pytest.mark.parametrize(
    ("limit", "remedy"), [(8 * 2**20, "is 8 MiB: `ulimit -l"), (resource.RLIM_INFINITY, "`MemoryMax`")]
)
def test_a_refusal_to_pin_names_the_limit(monkeypatch, limit, remedy):
    pretend_runtime(monkeypatch, 2)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    with pytest.raises(WorkerError, match=rf"16 MiB of host memory \(out of memory\).*{remedy}"):
        host_buffer(16 * 2**20, GPU)


def test_more_than_the_address_space_is_refused_with_the_reason():
    with pytest.raises(WorkerError, match="could not be allocated"):
        host_buffer(2**60, torch.device("cpu"))


@pytest.mark.gpu
def test_a_gpu_sees_the_buffer_as_pinned():
    assert host_buffer(2**20, GPU).is_pinned()
