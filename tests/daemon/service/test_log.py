import os
import re
import socket
import subprocess
import sys
import termios
import tty

import pytest

from tests.support.daemon import checkout_environment

LINES = 20_000  # Of 200 bytes each, which is more than the relay and the kernel hold.
# It logs, lets a child print as a worker would, reports that on another descriptor, and waits to be ended.
PROGRAM = f"""
import logging, os, subprocess, sys
from daemon.service.log import start_logging
start_logging()
for number in range({LINES}):
    logging.getLogger("daemon").info("line %d %s", number, "x" * 160)
child = "for number in range({LINES}): print('line', {LINES} + number, 'x' * 190)"
subprocess.run([sys.executable, "-c", child], stdout=2, check=True)
os.write(int(sys.argv[1]), b"done")
sys.stdin.read()
"""


def terminal():
    reader, writer = os.openpty()
    tty.setraw(writer)
    return reader, writer


def journal():
    return tuple(end.detach() for end in socket.socketpair())


def non_blocking_pipe():
    return os.pipe2(os.O_NONBLOCK)


def start(program, writer, *descriptors):
    process = subprocess.Popen(
        [sys.executable, "-c", program, *map(str, descriptors)],
        env=checkout_environment(),
        stdin=subprocess.PIPE,
        stderr=writer,
        pass_fds=descriptors,
    )
    for descriptor in (writer, *descriptors):
        os.close(descriptor)
    return process


def start_and_let_it_log(writer):
    report, report_writer = os.pipe()
    process = start(PROGRAM, writer, report_writer)
    with os.fdopen(report, "rb") as done:
        assert done.read(4) == b"done"
    return process


@pytest.mark.timeout(120)
@pytest.mark.parametrize("open_ends", [os.pipe, non_blocking_pipe, journal, terminal])
def test_a_reader_that_stops_holds_nobody_up_and_learns_what_it_missed(open_ends):
    reader, writer = open_ends()
    os.set_blocking(reader, True)
    expected = gaps = 0
    with start_and_let_it_log(writer), os.fdopen(reader) as log:
        while expected < 2 * LINES:
            line = log.readline()
            if gap := re.search(r"WARNING .* dropped (\d+) lines?\.$", line):
                expected, gaps = expected + int(gap[1]), gaps + 1
            else:
                assert re.search(rf"line {expected} (x{{160}}|x{{190}})$", line)
                expected += 1
    assert expected == 2 * LINES and gaps


@pytest.mark.timeout(120)
@pytest.mark.parametrize("reader_leaves", [False, True])
def test_a_reader_that_never_comes_back_does_not_prevent_the_exit(reader_leaves):
    reader, writer = os.pipe()
    with os.fdopen(reader) as log:
        if reader_leaves:
            log.close()
        process = start_and_let_it_log(writer)
        process.communicate()
    assert process.returncode == 0


def test_a_reader_that_keeps_up_gets_long_lines_any_bytes_and_the_last_words():
    program = """
import os, sys
from daemon.service.log import start_logging
start_logging()
sys.stderr.buffer.write(b"x" * 3_000_000 + b"\\n" + b"\\xff\\r\\0\\r\\n")
print("printed")
sys.exit("the reason")
"""
    done = subprocess.run([sys.executable, "-c", program], env=checkout_environment(), capture_output=True)
    assert (done.stdout, done.stderr) == (b"printed\n", b"x" * 3_000_000 + b"\n\xff\r\0\r\nthe reason\n")


def test_a_terminal_stays_one_so_that_progress_bars_show():
    reader, writer = terminal()
    termios.tcsetwinsize(writer, (30, 123))
    program = """
import os, sys
from daemon.service.log import start_logging
start_logging()
print(os.get_terminal_size(2).columns, file=sys.stderr)
"""
    with start(program, writer), os.fdopen(reader) as log:
        assert log.readline() == "123\n"
