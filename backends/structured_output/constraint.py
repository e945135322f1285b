"""The interface between the engine and a sequence's constraint."""

import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar, TypeVarTuple

from backends.structured_output.token_mask import TokenMask
from loaders.errors import GpuloomError

Args = TypeVarTuple("Args")
Result = TypeVar("Result")


class ConstraintError(Exception):
    """Ends a request, with a message for its client. `unsatisfiable` is False if the server is at fault."""

    def __init__(self, message: str, unsatisfiable: bool = True) -> None:
        super().__init__(message)
        self.unsatisfiable = unsatisfiable


class Review(NamedTuple):
    kept_tokens: int  # if the output is longer, it is rolled back to this length and sampled again
    released_tokens: int  # this many will never be rolled back, so the client may see them


class Constraint(Protocol):
    """Both methods get the whole output so far, which may have been rolled back or be unchanged.

    Masks are computed in other threads than reviews, but no two calls to one constraint overlap.
    """

    def token_mask(self, output: Sequence[int]) -> TokenMask | None:
        """Returns the tokens that may come next, at least one, or None to allow all."""

    def review(self, output: Sequence[int], finished: bool) -> Review:
        """Is called after each token. A finished output that is kept whole must be released whole."""


class IsolatedConstraint:
    """Turns any failure of a constraint into ConstraintError, which ends one request and not the worker."""

    def __init__(self, create: Callable[[], Constraint]) -> None:
        self._constraint = call_isolated(create)

    def token_mask(self, output: Sequence[int]) -> TokenMask | None:
        return call_isolated(self._constraint.token_mask, output)

    def review(self, output: Sequence[int], finished: bool) -> Review:
        return call_isolated(self._constraint.review, output, finished)


def call_isolated(function: Callable[[*Args], Result], *args: *Args) -> Result:
    """Raises ConstraintError for any failure."""
    try:
        return function(*args)
    except (ConstraintError, KeyboardInterrupt, SystemExit):
        raise
    except GpuloomError as error:
        raise ConstraintError(str(error), unsatisfiable=False) from error
    except BaseException as error:  # A panic in a Rust extension is not an Exception.
        traceback.print_exception(error)
        cause = f"{type(error).__name__}: {str(error)[:400]}"
        raise ConstraintError(f"Constraining the answer failed ({cause}).", unsatisfiable=False) from error
