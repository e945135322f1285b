"""Sampler presets (TabbyAPI's sampler overrides): server-wide default or forced values for request fields."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from backends.serving.language_model import ServedModel
from backends.structured_output.grammar_check import GrammarChecker
from endpoints.generation.constraints import format_as_lark
from endpoints.generation.parameters import CompletionParameters, GenerationParameters, field_aliases
from endpoints.generation.sampling import check_something_is_allowed, read_breakers
from endpoints.generation.tokens import check_vocabulary
from endpoints.generation.validation import check_limits, reject_unsupported
from endpoints.http.body import Body, validate
from endpoints.http.errors import ApiError, quoted
from loaders.errors import GpuloomError
from loaders.files.yaml_file import read_yaml
from loaders.settings.limits import LimitSettings

logger = logging.getLogger(__name__)
_BUILT_IN: Mapping[str, Mapping[str, object]] = {
    "safe_defaults": {"temperature": 0.8, "top_p": 0.9},
    "sample_preset": {
        "max_tokens": 150,
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
    },
}
MAX_OVERRIDES = 256

_LISTS = ("stop", "banned_strings", "banned_tokens", "allowed_tokens", "dry_sequence_breakers")
_RESPONSE_SHAPE_FIELDS = ("model", "stream", "stream_options", "n")
# These only tune samplers that gpuloom lacks, so any value is accepted.
_TUNING = ("mirostat_tau", "mirostat_eta", "adaptive_decay")
# A request may have only one output format, in any of these fields.
_FORMATS = ("json_schema", "regex_pattern", "grammar_string", "response_format")
_NO_FORMAT: tuple[object, ...] = (None, "", {}, {"type": "text"})
_MAIN_NAMES = {
    "typical_p": "typical",
    "allowed_token_ids": "allowed_tokens",
    "dynatemp_low": "min_temp",
    "dynatemp_high": "max_temp",
    "guidance_scale": "cfg_scale",
}


class Override(Body):
    model_config = ConfigDict(extra="forbid")

    override: Any = None
    force: bool = False
    additive: bool = False


class _Overrides(Body):
    overrides: dict[str, Override]


def read_overrides(written: object, limits: LimitSettings, checker: GrammarChecker) -> dict[str, Override]:
    """Raises ApiError for any value that a request would be rejected for."""
    if not isinstance(written, dict) or len(written) > MAX_OVERRIDES:
        raise ApiError(
            f"A preset holds at most {MAX_OVERRIDES} parameters, as in `temperature: {{override: 0.8}}`."
        )
    stated = {
        _MAIN_NAMES.get(name, name): entry
        for name, entry in written.items()
        if entry is not None and written.get(_MAIN_NAMES.get(name)) is None
    }
    overrides = validate(_Overrides, {"overrides": stated}).overrides
    for name, entry in overrides.items():
        if entry.additive and _is_supported(name) and name not in _LISTS:
            raise ApiError(f"{name} is not a list, so it cannot be additive.", param=name)
    values = {name: entry.override for name, entry in overrides.items()}
    check_limits(values, limits)
    reject_unsupported(values)
    _check_consistency(validate(CompletionParameters, apply_overrides(overrides, {"prompt": ""})), checker)
    return overrides


def unknown_names(overrides: Mapping[str, Override]) -> list[str]:
    return [name for name in overrides if not (_is_supported(name) or name in _TUNING or _is_rejected(name))]


def apply_overrides(overrides: Mapping[str, Override], fields: Mapping[str, Any]) -> dict[str, Any]:
    has_own_format = any(fields.get(name) not in _NO_FORMAT for name in _FORMATS)
    is_format_forced = any(_sets_format(name, entry) and entry.force for name, entry in overrides.items())
    fields = {name: value for name, value in fields.items() if not (is_format_forced and name in _FORMATS)}
    for name, entry in overrides.items():
        if entry.override is None or (_sets_format(name, entry) and has_own_format and not entry.force):
            continue
        # In TabbyAPI, 0 means off. In OpenAI's text completions it is a real value.
        is_off = name in ("logprobs", "max_tokens") and entry.override == 0
        value = None if is_off else entry.override
        aliases = _aliases(name)
        sent = next((fields[alias] for alias in aliases if fields.get(alias) is not None), None)
        if entry.force:
            for alias in aliases:
                fields.pop(alias, None)
            fields[name] = value
        elif not _is_supported(name):
            continue
        elif sent is None:
            fields[name] = value
        elif entry.additive:
            with suppress(ValueError):  # Keep what was sent, so that validation reports it.
                fields[name] = _as_list(name, value) + _as_list(name, sent)
    return fields


def _sets_format(name: str, entry: Override) -> bool:
    return name in _FORMATS and entry.override not in _NO_FORMAT


def _check_consistency(parameters: CompletionParameters, checker: GrammarChecker) -> None:
    if parameters.max_tokens and parameters.min_tokens > parameters.max_tokens:
        raise ApiError("min_tokens is more than max_tokens.", param="min_tokens")
    if parameters.top_logprobs and not parameters.wants_logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    if negative := [stop for stop in parameters.stop if isinstance(stop, int) and stop < 0]:
        raise ApiError(f"stop holds {quoted(negative[0])}, which is not a token id.", param="stop")
    check_something_is_allowed(parameters.allowed_tokens, frozenset(parameters.banned_tokens))
    format_as_lark(parameters, checker)  # Raises for two formats, or one that does not compile.


def _is_supported(name: str) -> bool:
    return name == "add_bos_token" or (
        name in GenerationParameters.model_fields and name not in (*_RESPONSE_SHAPE_FIELDS, "cache_salt")
    )


def _is_rejected(name: str) -> bool:
    """Whether gpuloom knows this sampler but lacks it, and so accepts only its off values."""
    try:
        reject_unsupported({name: object()})
    except ApiError:
        return True
    return False


def _aliases(name: str) -> list[str]:
    if name == "ban_eos_token":
        return [name, "ignore_eos"]  # TabbyAPI treats these as one parameter.
    return field_aliases(GenerationParameters, name)


def _as_list(name: str, value: object) -> list[object]:
    if name == "dry_sequence_breakers":
        return list(read_breakers(value))
    if name in ("banned_tokens", "allowed_tokens") and isinstance(value, str):
        return list(value.split(","))
    return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Preset:
    name: str | None = None  # None if the values came through the API, or there is no preset.
    overrides: Mapping[str, Override] = field(default_factory=dict)


class Presets:
    """`active` and `apply` are fast. The other methods read the disk, and may be called from any thread."""

    def __init__(self, folder: Path, limits: Callable[[], LimitSettings] = LimitSettings) -> None:
        """`limits` returns the current request limits, which also apply to presets."""
        self.active = Preset()
        self.error: str | None = None  # Why the wanted preset is not the active one.
        self._folder = folder / "sampler_overrides"
        self._limits = limits
        self._checker = GrammarChecker()
        self._configured: str | None = None
        self._wanted: str | None = None  # Differs from the active name while its file is missing or invalid.
        self._lock = threading.Lock()

    def apply(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns a request's decoded body with the active preset applied."""
        return apply_overrides(self.active.overrides, fields)

    def configure(self, name: str | None) -> None:
        """Follows the config's `override_preset`. A switch through the API lasts until that key changes."""
        with self._lock:
            if name == self._configured:
                return
            self._configured = self._wanted = name
            if name is None:
                self.active = Preset()
        self.refresh()

    def refresh(self) -> None:
        """Rereads the preset's file. If it is missing or invalid, the current values are kept."""
        with self._lock:
            self.error = None
            if self._wanted is None:
                return
            try:
                self.active = self._read(self._wanted)
            except GpuloomError as error:
                self.error = f"Sampler defaults stay as they were. {error}"
                logger.warning("%s", self.error)

    def switch(self, choice: str | dict[str, Any], models: Sequence[ServedModel] = ()) -> None:
        """Activates a named preset or the given values. Their token ids must be valid for all `models`."""
        with self._lock:
            if isinstance(choice, str):
                preset = self._read(choice)
            else:
                preset = Preset(None, read_overrides(choice, self._limits(), self._checker))
                if unknown := unknown_names(preset.overrides):
                    raise ApiError(_describe_unknown(unknown), param="overrides")
            _check_token_ids(preset, models)
            self.active, self._wanted, self.error = preset, preset.name, None

    def names(self) -> list[str]:
        return sorted({*self._files(), *_BUILT_IN})

    def _files(self) -> dict[str, Path]:
        # A name is looked up in this listing and never joined to a path, so it cannot leave the folder.
        paths = [*self._folder.glob("*.yaml"), *self._folder.glob("*.yml")]
        return {path.stem: path for path in paths if path.name.isprintable() and path.name[0] != "."}

    def _read(self, wanted: str) -> Preset:
        name = wanted.removesuffix(".yml").removesuffix(".yaml")
        if path := self._files().get(name):
            return Preset(name, _read_file(path, self._limits(), self._checker))
        if values := _BUILT_IN.get(name):
            return Preset(name, {key: Override(override=value) for key, value in values.items()})
        raise ApiError(
            f"There is no sampler preset {quoted(wanted)}. Use one of {', '.join(self.names())}, "
            f"or put a .yml file of that name in {self._folder}.",
            param="preset",
        )


def _read_file(path: Path, limits: LimitSettings, checker: GrammarChecker) -> dict[str, Override]:
    try:
        written = read_yaml(path)
    except OSError as error:
        raise ApiError(f"Cannot read {path}: {error.strerror}.", param="preset") from error
    except GpuloomError as error:
        raise ApiError(str(error), param="preset") from error
    if written is None:
        # An editor that saves in place empties the file first.
        raise ApiError(f"{path} is empty. For a preset with no values, write {{}}.", param="preset")
    try:
        overrides = read_overrides(written, limits, checker)
    except ApiError as error:
        raise ApiError(f"{path}: {error}", param="preset") from error
    if unknown := unknown_names(overrides):
        logger.warning("%s: %s It is ignored.", path, _describe_unknown(unknown))
    return {name: entry for name, entry in overrides.items() if name not in unknown}


def _check_token_ids(preset: Preset, models: Sequence[ServedModel]) -> None:
    parameters = validate(GenerationParameters, apply_overrides(preset.overrides, {}))
    for model in models:
        check_vocabulary(parameters.logit_bias, model, "logit_bias")
        check_vocabulary(parameters.banned_tokens, model, "banned_tokens")
        check_vocabulary(parameters.allowed_tokens, model, "allowed_tokens")
        check_vocabulary([stop for stop in parameters.stop if isinstance(stop, int)], model, "stop")


def _describe_unknown(names: list[str]) -> str:
    listed = ", ".join(map(quoted, names))
    return f"A preset cannot set {listed}: it takes sampling parameters, each under its main name."
