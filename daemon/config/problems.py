"""Errors and warnings about the config, each tied to the line, variable or flag that caused it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from loaders.errors import GpuloomError

MAX_PROBLEMS = 50
_MAX_SHOWN_CHARACTERS = 80


@dataclass(frozen=True)
class Origin:
    """Where a value came from: a line of a file, a variable or a flag, and the key as spelled there."""

    source: str
    line: int | None = None
    key: str = ""

    @property
    def location(self) -> str:
        return self.source if self.line is None else f"{self.source}, line {self.line}"


@dataclass(frozen=True)
class Problem:
    origin: Origin
    message: str
    value: object = None

    def __str__(self) -> str:
        subject = _shorten(self.origin.key)
        if self.value is not None:
            subject += f" is {_shorten(_format_value(self.value))}"
        text = ": ".join(part for part in (self.origin.location, subject, self.message) if part)
        # Escaping keeps each problem on one line of a log or terminal, whatever the user's text holds.
        return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class ConfigError(GpuloomError):
    def __init__(self, *problems: Problem, complete: bool = True) -> None:
        self.problems = _in_reading_order(problems)
        lines = [str(problem) for problem in self.problems]
        if len(lines) > 1:
            lines.insert(0, f"the config has {'' if complete else 'at least '}{len(lines)} problems")
        super().__init__("\n  ".join(lines))


class Problems:
    """Collects every problem of one load, so that the user can fix them all in one edit.

    An inherited value is checked once for each model, but is reported once.
    """

    def __init__(self) -> None:
        self._errors: dict[str, Problem] = {}
        self._warnings: dict[str, Problem] = {}

    def error(self, origin: Origin, message: str, value: object = None) -> None:
        problem = Problem(origin, message, value)
        self._errors[str(problem)] = problem
        if len(self._errors) >= MAX_PROBLEMS:
            raise ConfigError(*self._errors.values(), complete=False)

    def warn(self, origin: Origin, message: str) -> None:
        problem = Problem(origin, message)
        self._warnings[str(problem)] = problem

    def raise_errors(self) -> None:
        if self._errors:
            raise ConfigError(*self._errors.values())

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(str(problem) for problem in _in_reading_order(list(self._warnings.values())))


def _in_reading_order(problems: Sequence[Problem]) -> tuple[Problem, ...]:
    return tuple(sorted(problems, key=lambda problem: problem.origin.line or math.inf))


def _format_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(_format_value(item) for item in value)}]"
    if isinstance(value, dict):
        # Only the keys are shown, because a misplaced block may hold secrets.
        return f"{{{', '.join(f'{key}: ...' for key in value)}}}"
    return "blank" if value is None or value == "" else str(value)


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}..."
