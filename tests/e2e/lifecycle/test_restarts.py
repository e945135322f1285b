import shutil

import psutil
import pytest

from tests.support.daemon import running_daemon
from tests.support.live import load
from tests.support.serving import greedy, model_status, virtual_cpus, wait_for, wait_for_state


@pytest.mark.slow
def test_a_restart_that_the_system_refuses_is_tried_again(tmp_path, tiny_folder):
    (scratch := tmp_path / "scratch").mkdir()
    config = {"model": {"model_name": tiny_folder}, "hardware": virtual_cpus(1)}
    with running_daemon(tmp_path, config, environment={"TMPDIR": str(scratch)}) as daemon:
        before = greedy(daemon, [5, 6, 7], 4)["text"]
        shutil.rmtree(scratch)
        psutil.Process(model_status(daemon)["workers"][0]["pid"]).kill()
        wait_for(lambda: "No such file" in (model_status(daemon)["error"] or ""))
        assert "No such file" in load(daemon, str(tiny_folder))  # its workers are kept, but they are down
        scratch.mkdir()
        wait_for_state(daemon, "ready")
        assert greedy(daemon, [5, 6, 7], 4)["text"] == before
