"""What the engine asks of whatever holds one sequence to its rules."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy
from numpy.typing import NDArray


class GuideError(Exception):
    """This request cannot go on. The message is for its client."""

    by_own_rules = True


class BrokenGuideError(GuideError):
    """The fault is the server's."""

    by_own_rules = False


class Review(NamedTuple):
    kept_tokens: int  # fewer than the output has, to draw again from there
    released_tokens: int  # these will never be taken back, so the client may see them


class Guide(Protocol):
    """Both methods get the whole output so far. It may have been cut back, or be the same as last time.

    `allowed` may be asked about an output before `review` is, and so about one that is to be taken back,
    or that has ended. Its answer is then not used.
    """

    def allowed(self, output: Sequence[int]) -> NDArray[numpy.bool_] | None:
        """For each id of the vocabulary, whether it may come next. At least one may. None allows all."""

    def review(self, output: Sequence[int], finished: bool) -> Review:
        """Called after each token. A finished output that is kept whole is released whole."""
