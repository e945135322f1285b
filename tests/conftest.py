import os
import shutil
from pathlib import Path

import pytest

from tests.support.daemon import checkout_environment
from tests.support.fork_server import FOLDER_VARIABLE, fork_child, fork_servers


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests measure a GPU's memory, so there they run one at a time. Elsewhere one extra fills the waits."""
    return 0 if shutil.which("nvidia-smi") else min(len(os.sched_getaffinity(0)) + 1, 8)


def pytest_configure(config):
    if getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the other cores run other tests


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("runs only with --slow")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def smol_folder():
    """SmolLM2-135M-Instruct with its real weights (270 MB, kept in the hub cache). Do not write to it."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors", "merges.txt"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random float32 Llama of the shape in examples/shapes/tiny, in two shards. Do not write to it."""
    from scripts.random_model import make_random_model

    return make_random_model("tiny", tmp_path_factory.mktemp("models") / "tiny", shard_bytes=1_200_000)


@pytest.fixture(scope="session", autouse=True)
def forked_workers():
    """The CPU workers of this process, and of each `running_daemon`, come from the fork servers."""
    with fork_servers(checkout_environment()) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv(FOLDER_VARIABLE, folder)
        patch.setattr("backends.serving.launcher.start_child", fork_child)
        yield
