import httpx
import pytest

from tests.support.daemon import running_daemon
from tests.support.reciting import OneToken, reciting_config, reply

OSLO, LIMA = ("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})
SCRIPTS = {
    "hello": ["Hello there, wörld!"],
    "think": [reply("It is four.", reasoning="Two and two make four."), reply("Still four.")],
    "weather": [
        reply("Let me look.", OSLO, LIMA, reasoning="There are two cities."),
        reply("", ("weather", {"city": "Pune"}), reasoning="One more is needed."),
        reply("It is sunny everywhere."),
    ],
    "strict": [
        OneToken(reply("", OSLO, LIMA)),
        OneToken(reply("", ("weather", {"city": "Pune"}))),
        reply("It is sunny everywhere."),
    ],
    "call": [reply("", OSLO)],
    "custom": [
        reply("", ("shell", {"input": 'echo "é😀"\nls \\'}), ("crm.find", {"who": "Ann"})),
        reply("Both have run."),
    ],
    "json": [OneToken('{"city": "Oslo", "days": 3}')],
}


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    """Runs one request at a time, so that one that is not cancelled blocks the next for minutes."""
    folder = tmp_path_factory.mktemp("responses")
    (folder / "api_tokens.yml").write_text("api_key: [first-key, second-key]\nadmin_key: admin-key\n")
    config = reciting_config(folder, SCRIPTS, max_batch_size=1)
    config["network"] = {"sse_ping_interval": 1}
    with running_daemon(folder, config, environment={"OMP_NUM_THREADS": "1"}) as daemon:
        yield daemon
        assert "Traceback" not in daemon.log()


@pytest.fixture(scope="session")
def client(daemon):
    with daemon.client() as client:
        yield client


@pytest.fixture(scope="session")
def http(daemon):
    headers = {"Authorization": f"Bearer {daemon.api_key}"}
    with httpx.Client(base_url=daemon.url, headers=headers, timeout=60, trust_env=False) as http:
        yield http


@pytest.fixture
def configure(daemon):
    """Changes keys of the running daemon, for one test."""
    with daemon.reconfiguring() as configure:
        yield configure
