"""Keeps a guide's faults to its own request: the worker that runs it serves many others."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy
from numpy.typing import NDArray

from backends.guides.interface import BrokenGuideError, Guide, GuideError, Review
from loaders.errors import GpuloomError


class ContainedGuide:
    """It raises nothing but GuideError."""

    def __init__(self, make_guide: Callable[[], Guide]) -> None:
        with _contained():
            self._guide = make_guide()

    def allowed(self, output: Sequence[int]) -> NDArray[numpy.bool_] | None:
        with _contained():
            return self._guide.allowed(output)

    def review(self, output: Sequence[int], finished: bool) -> Review:
        with _contained():
            return self._guide.review(output, finished)


@contextmanager
def _contained() -> Iterator[None]:
    try:
        yield
    except (GuideError, KeyboardInterrupt, SystemExit):
        raise
    except GpuloomError as error:
        raise BrokenGuideError(str(error)) from error
    except BaseException as error:  # a panic in a Rust extension is no Exception
        traceback.print_exception(error)
        cause = f"{type(error).__name__}: {str(error)[:400]}"
        raise BrokenGuideError(f"Holding the answer to its rules failed ({cause}).") from error
