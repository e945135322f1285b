"""Where the daemon's log goes, and how much of it."""

import logging
import os

from loaders.errors import GpuloomError

_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def start_logging() -> None:
    variable = next((name for name in ("GPULOOM_LOG_LEVEL", "TABBY_LOG_LEVEL") if os.environ.get(name)), None)
    level = os.environ[variable].strip().upper() if variable else "INFO"
    if level not in _LOG_LEVELS:
        raise GpuloomError(f"{variable} is {level!r}. Use one of {', '.join(_LOG_LEVELS)}.")
    # Libraries log each request that they make at INFO, so only our own packages go below WARNING.
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    for package in ("daemon", "endpoints", "backends", "loaders"):
        logging.getLogger(package).setLevel(level)
