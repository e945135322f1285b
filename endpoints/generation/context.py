"""The state that all routes share."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar, cast

from fastapi import Request

from backends.serving.registry import ModelRegistry
from backends.structured_output.grammar_check import GrammarChecker
from endpoints.generation.control import DaemonControl
from endpoints.generation.presets import Presets
from endpoints.http.context import HttpContext, HttpOptions, http_context

State = TypeVar("State")


class AppContext(HttpContext):
    def __init__(
        self, options: HttpOptions, registry: ModelRegistry, control: DaemonControl, config_folder: Path
    ) -> None:
        super().__init__(options)
        self.started_at = datetime.now(UTC)
        self.registry = registry
        self.control = control
        self.presets = Presets(config_folder, lambda: self.options.limits)
        self.grammar_checker = GrammarChecker()
        self._states: dict[type, object] = {}

    def state(self, kind: type[State]) -> State:
        """Returns this app's only instance of `kind`, for state that is private to one group of routes."""
        if kind not in self._states:
            self._states[kind] = kind()
        return cast(State, self._states[kind])


def app_context(request: Request) -> AppContext:
    return cast(AppContext, http_context(request))
