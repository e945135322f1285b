"""The daemon's log, which never makes the daemon or a worker wait for whoever reads it.

A write to a full pipe, to a stopped terminal or to a stalled journald blocks. So the descriptors of standard
output and error are replaced by relays, which also catch what workers and native libraries print.
"""

import atexit
import logging
import os
import select
import stat
import sys
import termios
import threading
import tty
import warnings
from contextlib import suppress
from typing import TextIO

from loaders.errors import GpuloomError

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_FORMATTER = logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")
_MAX_WAITING_BYTES = 2**20
_MIN_WAITING_LINES = 16  # One logged prompt can be larger than the whole buffer.
_EXIT_TIMEOUT_S = 2


def start_logging() -> None:
    variable = next((name for name in ("GPULOOM_LOG_LEVEL", "TABBY_LOG_LEVEL") if os.environ.get(name)), None)
    level = os.environ[variable].strip().upper() if variable else "INFO"
    if level not in _LEVELS:
        raise GpuloomError(f"{variable} is {level!r}. Use one of {', '.join(_LEVELS)}.")
    for stream in filter(None, (sys.stdout, sys.stderr)):
        # A file has no reader to wait for, and a direct write survives a crash.
        if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            atexit.register(Relay(stream).close)
    handler = logging.StreamHandler()
    handler.setFormatter(_FORMATTER)
    logging.basicConfig(handlers=[handler])
    # Libraries log each request that they make at INFO, so only our own packages go below WARNING.
    for package in ("daemon", "endpoints", "backends", "loaders"):
        logging.getLogger(package).setLevel(level)
    # Pillow warns of odd images, so any client could fill the log.
    warnings.filterwarnings("ignore", module=r"PIL\.")


class Relay:
    """Takes over a stream's descriptor. One thread always reads from it, and another waits for the reader.

    While the buffer between them is full, whole lines are dropped. A warning then marks the gap.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._changed = threading.Condition()
        self._waiting: list[str] = []
        self._waiting_bytes = self._dropped = 0
        self._ended = False
        self._target = os.dup(stream.fileno())
        source, sink = _open_channel(self._target)
        os.dup2(sink, stream.fileno())
        os.close(sink)
        threading.Thread(target=self._collect, args=(source,), daemon=True).start()
        self._writer = threading.Thread(target=self._forward, daemon=True)
        self._writer.start()

    def close(self) -> None:
        """Gives the reader a moment to take the last lines, which may say why the daemon ends."""
        self._stream.flush()
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self._stream.fileno())
        self._writer.join(_EXIT_TIMEOUT_S)

    def _collect(self, source: int) -> None:
        # Latin-1 passes all bytes through. Text mode also ends a line at the \r of a progress bar.
        # Once its last writer has closed it, a pseudo-terminal raises where a pipe ends.
        with suppress(OSError), open(source, encoding="latin-1", newline="") as lines:
            for line in lines:
                with self._changed:
                    if self._waiting_bytes > _MAX_WAITING_BYTES and len(self._waiting) >= _MIN_WAITING_LINES:
                        self._dropped += 1
                    else:
                        self._waiting.append(line)
                        self._waiting_bytes += len(line)
                        self._changed.notify()
        with self._changed:
            self._ended = True
            self._changed.notify()

    def _forward(self) -> None:
        unreported = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._ended)
                lines, unreported = self._waiting, unreported + self._dropped
                self._waiting, self._waiting_bytes, self._dropped = [], 0, 0
            if not lines:
                os.close(self._target)
                return
            try:
                self._write("".join(lines) + (_gap_warning(unreported) if unreported else ""))
                unreported = 0
            except OSError:  # The reader has gone. A named pipe may get another.
                unreported += len(lines)

    def _write(self, text: str) -> None:
        unwritten = memoryview(text.encode("latin-1"))
        while unwritten:
            select.select([], [self._target], [])  # The descriptor may have been inherited as non-blocking.
            unwritten = unwritten[os.write(self._target, unwritten) :]


def _open_channel(target: int) -> tuple[int, int]:
    """Returns the ends to read and to write. A terminal stays one, so that downloads show their progress."""
    if not os.isatty(target):
        return os.pipe()
    source, sink = os.openpty()
    tty.setraw(sink)
    termios.tcsetwinsize(sink, termios.tcgetwinsize(target))
    return source, sink


def _gap_warning(lines: int) -> str:
    message = f"The log's reader fell behind, so gpuloom dropped {lines} line{'s' * (lines != 1)}."
    return _FORMATTER.format(logging.makeLogRecord({"levelname": "WARNING", "msg": message})) + "\n"
