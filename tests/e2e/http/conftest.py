import httpx
import pytest

from tests.support.daemon import running_daemon


@pytest.fixture(scope="session")
def open_daemon(tiny_folder, tmp_path_factory):
    """Serves `tiny` with keys off, one request at a time."""
    config = {
        "network": {"disable_auth": True, "allowed_origins": ["http://friend.test:8000"]},
        "model": {"model_dir": tiny_folder.parent, "model_name": "tiny", "max_batch_size": 1},
    }
    environment = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GPULOOM_LOG_LEVEL": "DEBUG"}
    with running_daemon(tmp_path_factory.mktemp("guards"), config, environment=environment) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def http_client(open_daemon):
    with httpx.Client(base_url=open_daemon.url, timeout=60, trust_env=False) as http_client:
        yield http_client


@pytest.fixture
def configure(open_daemon):
    """Changes keys of the running daemon, for one test."""
    with open_daemon.reconfiguring() as configure:
        yield configure
