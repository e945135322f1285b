"""The fields of a request that say how tokens are picked."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from pydantic import AfterValidator, AliasChoices, Field, PlainValidator, model_validator

from backends.sampling import LONGEST_DRY_MATCH
from endpoints.body import Body
from endpoints.errors import quoted

_LONGEST_BREAKERS_TEXT = 2**20

_PENALTY_RANGE = ("penalty_range", "repetition_range", "repetition_penalty_range", "rep_pen_range")
_MIN_TEMP, _MAX_TEMP = ("min_temp", "dynatemp_low"), ("max_temp", "dynatemp_high")
_TEMP_EXPONENT = ("temp_exponent", "dynatemp_exponent")
_DRY_RANGE = ("dry_range", "dry_penalty_last_n")
_TYPICAL = ("typical", "typical_p")

# The spellings of a sampler's switch, the values besides null that mean "off", and the fields that tune it.
_SWITCHES: tuple[tuple[tuple[str, ...], tuple[float, ...], tuple[str, ...]], ...] = (
    (_TYPICAL, (0, 1), ()),
    (("tfs",), (0, 1), ()),
    (("top_a",), (0,), ()),
    (("smoothing_factor",), (0,), ()),
    (("xtc_probability",), (0,), ("xtc_threshold",)),
    (("dry_multiplier",), (0,), ("dry_base", "dry_allowed_length", "dry_sequence_breakers", *_DRY_RANGE)),
)


def without_idle_samplers(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Clients send the settings of samplers that are off, with whatever values they happen to hold."""
    idle: set[str] = set()
    for spellings, off_values, tuning in _SWITCHES:
        if _first_sent(fields, spellings, 0) in off_values:
            idle.update(spellings, tuning)
    low, high = _first_sent(fields, _MIN_TEMP, 1), _first_sent(fields, _MAX_TEMP, 1)
    if isinstance(low, int | float) and isinstance(high, int | float) and high <= low:
        idle.update(_MIN_TEMP, _MAX_TEMP, _TEMP_EXPONENT)
    if isinstance(tokens := _first_sent(fields, _PENALTY_RANGE, 0), int | float) and tokens <= 0:
        idle.add("repetition_decay")
    return {name: value for name, value in fields.items() if name not in idle}


def read_breakers(value: object) -> list[str]:
    """A list, or the JSON of one, whose brackets may be left out."""
    if isinstance(value, str):
        if len(value) > _LONGEST_BREAKERS_TEXT:
            raise ValueError(f"Input should have at most {_LONGEST_BREAKERS_TEXT} characters")
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(value if value.lstrip()[:1] == "[" else f"[{value}]", type=list[str])
    elif isinstance(value, list) and all(isinstance(entry, str) for entry in value):
        return value
    raise ValueError("Input should be a list of strings, or such a list as JSON text")


def _first_sent(fields: Mapping[str, Any], spellings: tuple[str, ...], default: int) -> object:
    return next((fields[name] for name in spellings if fields.get(name) is not None), default)


def _check_dry_base(base: float) -> float:
    if 0 < base < 1:
        raise ValueError("Input should be at least 1, or 0 for the default")
    return base


def _read_id(text: str) -> int:
    digits = text.strip()
    if not (digits.isdecimal() and len(digits) < 20):
        raise ValueError(f"{quoted(text)} is not a token id")
    return int(digits)


def _read_id_list(value: object) -> list[int]:
    entries = value.split(",") if isinstance(value, str) else value
    if not isinstance(entries, list) or any(type(entry) not in (str, int) for entry in entries):
        raise ValueError("Input should be a list of token ids")
    return [_read_id(text) for text in map(str, entries) if text.strip()]


def _read_logit_bias(value: object) -> dict[int, float]:
    if not isinstance(value, dict):
        raise ValueError("Input should be an object that maps token ids to biases")
    if not all(type(bias) in (int, float) and -100 <= bias <= 100 for bias in value.values()):
        raise ValueError("Each bias should be a number from -100 to 100")
    return {_read_id(text): float(bias) for text, bias in value.items()}


TokenIds = Annotated[list[int], PlainValidator(_read_id_list, json_schema_input_type=list[int] | str)]


class SamplerParameters(Body):
    """A sampler that is None takes the model's default."""

    temperature: float | None = Field(default=None, ge=0, le=10)
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        default=None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "rep_pen")
    )
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: Annotated[
        dict[int, float], PlainValidator(_read_logit_bias, json_schema_input_type=dict[str, float])
    ] = Field(default={})
    banned_tokens: TokenIds = Field(
        default=[], validation_alias=AliasChoices("banned_tokens", "custom_token_bans")
    )
    allowed_tokens: TokenIds = Field(
        default=[], validation_alias=AliasChoices("allowed_tokens", "allowed_token_ids")
    )
    ban_eos_token: bool = Field(default=False, description="No end token is drawn")

    penalty_range: int = Field(
        default=-1, validation_alias=AliasChoices(*_PENALTY_RANGE), description="0 or less is all tokens"
    )
    repetition_decay: int = Field(default=0, description="0 or less is none")
    dry_multiplier: float = Field(default=0.0, ge=0, le=100)
    dry_base: Annotated[float, AfterValidator(_check_dry_base)] = Field(
        default=0.0, ge=0, le=100, description="0 is 1.75"
    )
    dry_allowed_length: int = Field(default=0, ge=0, le=LONGEST_DRY_MATCH, description="0 is 2")
    dry_range: int = Field(
        default=0, validation_alias=AliasChoices(*_DRY_RANGE), description="0 or less is all tokens"
    )
    dry_sequence_breakers: Annotated[
        list[str], PlainValidator(read_breakers, json_schema_input_type=list[str] | str)
    ] = Field(default=[])

    smoothing_factor: float = Field(default=0.0, ge=0, le=100)
    top_a: float = Field(default=0.0, ge=0, le=1)
    tfs: float = Field(default=1.0, ge=0, le=1)
    typical: float = Field(default=1.0, ge=0, le=1, validation_alias=AliasChoices(*_TYPICAL))
    temperature_last: bool = False
    min_temp: float = Field(default=1.0, ge=0, le=10, validation_alias=AliasChoices(*_MIN_TEMP))
    max_temp: float = Field(default=1.0, ge=0, le=10, validation_alias=AliasChoices(*_MAX_TEMP))
    temp_exponent: float = Field(default=1.0, ge=0, le=100, validation_alias=AliasChoices(*_TEMP_EXPONENT))
    xtc_probability: float = Field(default=0.0, ge=0, le=1)
    xtc_threshold: float = Field(default=0.1, ge=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _pass_over_idle_samplers(cls, fields: object) -> object:
        return without_idle_samplers(fields) if isinstance(fields, dict) else fields
