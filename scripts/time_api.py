"""Tokens a second that the API process streams to 2,048 clients, fed by eight stand-in workers.

    python -m scripts.time_api

The stand-ins offer 102,400 tokens a second between them. The clients run on the same machine.
"""

import asyncio
import os
import tempfile
import time
from pathlib import Path

import psutil

from daemon.cli.bench.measure import measure
from daemon.cli.bench.workloads import Workload
from daemon.cli.console.address import find_server
from endpoints.http.server import raise_open_file_limit
from scripts.random_model import make_random_model
from tests.support.daemon import checkout_environment, running_daemon
from tests.support.serving import virtual_cpus

WORKLOAD = Workload("api", requests=2048, prompt_tokens=128, output_tokens=1024, measure="throughput")


def main() -> None:
    raise_open_file_limit()
    search_path = [checkout_environment()["PYTHONPATH"], str(Path(__file__).with_name("stand_in_site"))]
    with tempfile.TemporaryDirectory() as scratch:
        model = {"model_name": make_random_model("tiny", Path(scratch) / "tiny"), "max_batch_size": 256}
        config = {"hardware": virtual_cpus(*[1] * 8), "model": model}
        with running_daemon(
            Path(scratch), config, environment={"PYTHONPATH": os.pathsep.join(search_path)}
        ) as daemon:
            target, process = (
                find_server(Path(scratch) / "config.yml", None, None),
                psutil.Process(daemon.process.pid),
            )
            started_s, started_cpu_s = time.monotonic(), sum(process.cpu_times()[:2])
            report = asyncio.run(
                measure(target, [WORKLOAD], model=None, runs=3, timeout_s=300, progress=print)
            )
            share = (sum(process.cpu_times()[:2]) - started_cpu_s) / (time.monotonic() - started_s)
    print(report.table(), f"The API process used {share:.0%} of a core.", *report.warnings(), sep="\n")
    if report.errors():
        raise SystemExit(f"error: {report.errors()[0]}")


if __name__ == "__main__":
    main()
