import itertools
import json
import subprocess
import sys
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from scripts import benchmark
from scripts.watching import watching_peak
from tests.support.daemon import CHECKOUT, clean_environment


def test_the_peak_counts_a_spike_and_not_what_was_there_before():
    readings, spike_is_over = iter([500, 600, 900, 700]), threading.Event()

    def read():
        if (value := next(readings, 550)) == 550:
            spike_is_over.set()
        return value

    with watching_peak(read) as peak:
        assert spike_is_over.wait(30)
    assert peak.used_bytes == 400


def test_a_failed_reading_is_not_a_low_peak():
    readings = iter([1, 0])
    with pytest.raises(ZeroDivisionError), watching_peak(lambda: 1 // next(readings)):
        pass


@pytest.mark.slow
def test_one_command_makes_starts_checks_and_times_a_model(tmp_path):
    command = [sys.executable, CHECKOUT / "scripts/benchmark.py", "tiny", "--layers=1", "--runs=1"]
    command += ["--quantized=Q8_0"]
    command += ["--workload=prompt,team", "--set=cache_size=32768", "--out=results", "--verdicts"]
    subprocess.run(command, cwd=tmp_path, env=clean_environment(), check=True)
    results = json.loads((tmp_path / "results/benchmark.json").read_text())
    assert results["error"] is None
    assert [(result["name"], result["median"] > 0) for result in results["bench"]["workloads"]] == [
        ("prompt", True),
        ("team", True),
    ]
    assert 0.8 < results["weights"]["planned_bytes"] / results["weights"]["stored_bytes"] < 1.05
    assert results["watched"]["team"]["median"] > 0
    (replica,) = results["plan"]["models"][0]["replicas"]
    assert (replica["cache_tokens"], replica["shards"][0]["layers"]) == (32768, [0, 1])


@pytest.mark.slow
def test_a_peak_above_the_plan_fails_and_shows_the_log(tiny_folder, monkeypatch, capsys):
    # The fake card's used memory jumps by a terabyte. Its UUID, -1, hides every real card from the daemon.
    readings = itertools.chain([0], itertools.repeat(1 << 40))
    monkeypatch.setattr(benchmark, "read_inventory", lambda hardware: [SimpleNamespace(uuid="-1")])
    monkeypatch.setattr(benchmark, "card_memory", lambda uuid: nullcontext(lambda: next(readings)))
    monkeypatch.setattr(sys, "argv", ["benchmark.py", str(tiny_folder), "--workload=prompt", "--runs=1"])
    with pytest.raises(SystemExit, match="MiB above the plan"):
        benchmark.main()
    printed = capsys.readouterr()
    assert "1,048,576 MiB at the peak" in printed.out
    assert "The daemon's log ends" in printed.err
