"""Write the records of a release from this checkout: `python -m tests.released.record VERSION`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts.random_model import make_random_model
from tests.released import command_line, server
from tests.released.facts import write_record


def record(release, scratch):
    for name, observe in command_line.OBSERVERS.items():
        write_record(release / f"{name}.yml", observe(release, scratch))
    tiny_folder = make_random_model("tiny", scratch / "tiny")
    with server.running_server(release, scratch / "server", tiny_folder) as running:
        for name, observe in server.OBSERVERS.items():
            write_record(release / f"{name}.yml", observe(running))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        record(Path(__file__).resolve().parent / sys.argv[1], Path(scratch))
