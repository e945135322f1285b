"""A request's sampling fields, and their translation into the engine's SamplingParams."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import AfterValidator, AliasChoices, Field, PlainValidator, model_validator

from backends.protocol.sampling_params import MAX_DRY_MATCH, SamplingParams, pack_ids
from backends.serving.language_model import ServedModel
from endpoints.generation.tokens import check_vocabulary
from endpoints.http.body import Body
from endpoints.http.errors import ApiError, quoted
from loaders.tokenization.tokenizer import Tokenizer

_DEFAULTS = SamplingParams()
_DEFAULT_BREAKERS = ("\n", ":", '"', "*")
_MAX_DECAY = 2**53  # This is longer than any context, and can still be serialized.
_MIN_TEMPERATURE = 1e-5  # Lower values are greedy in effect, and dividing by them can overflow.
_MAX_BREAKERS_CHARACTERS = 2**20

_PENALTY_RANGE = ("penalty_range", "repetition_range", "repetition_penalty_range", "rep_pen_range")
_MIN_TEMP, _MAX_TEMP = ("min_temp", "dynatemp_low"), ("max_temp", "dynatemp_high")
_TEMP_EXPONENT = ("temp_exponent", "dynatemp_exponent")
_DRY_RANGE = ("dry_range", "dry_penalty_last_n")
_TYPICAL = ("typical", "typical_p")

# Each row has the aliases of a sampler's switch, its "off" values besides null, and its other fields.
_SWITCHES: tuple[tuple[tuple[str, ...], tuple[float, ...], tuple[str, ...]], ...] = (
    (_TYPICAL, (0, 1), ()),
    (("tfs",), (0, 1), ()),
    (("top_a",), (0,), ()),
    (("smoothing_factor",), (0,), ()),
    (("xtc_probability",), (0,), ("xtc_threshold",)),
    (("dry_multiplier",), (0,), ("dry_base", "dry_allowed_length", "dry_sequence_breakers", *_DRY_RANGE)),
)


def without_disabled_samplers(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Clients send arbitrary values for the settings of samplers that are switched off."""
    disabled: set[str] = set()
    for aliases, off_values, tuning in _SWITCHES:
        if _first_sent(fields, aliases, 0) in off_values:
            disabled.update(aliases, tuning)
    low, high = _first_sent(fields, _MIN_TEMP, 1), _first_sent(fields, _MAX_TEMP, 1)
    if isinstance(low, int | float) and isinstance(high, int | float) and high <= low:
        disabled.update(_MIN_TEMP, _MAX_TEMP, _TEMP_EXPONENT)
    if isinstance(tokens := _first_sent(fields, _PENALTY_RANGE, 0), int | float) and tokens <= 0:
        disabled.add("repetition_decay")
    return {name: value for name, value in fields.items() if name not in disabled}


def read_breakers(value: object) -> list[str]:
    """Accepts a list, or its JSON text with or without the brackets."""
    if isinstance(value, str):
        if len(value) > _MAX_BREAKERS_CHARACTERS:
            raise ValueError(f"Input should have at most {_MAX_BREAKERS_CHARACTERS} characters")
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(value if value.lstrip()[:1] == "[" else f"[{value}]", type=list[str])
    elif isinstance(value, list) and all(isinstance(entry, str) for entry in value):
        return value
    raise ValueError("Input should be a list of strings, or such a list as JSON text")


def _first_sent(fields: Mapping[str, Any], aliases: tuple[str, ...], default: int) -> object:
    return next((fields[name] for name in aliases if fields.get(name) is not None), default)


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


class SamplerFields(Body):
    """A field that is None takes the model's default."""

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
    ban_eos_token: bool = Field(default=False, description="EOS is never sampled")

    penalty_range: int = Field(
        default=-1, validation_alias=AliasChoices(*_PENALTY_RANGE), description="0 or less is all tokens"
    )
    repetition_decay: int = Field(default=0, description="0 or less is none")
    dry_multiplier: float = Field(default=0.0, ge=0, le=100)
    dry_base: Annotated[float, AfterValidator(_check_dry_base)] = Field(
        default=0.0, ge=0, le=100, description="0 is 1.75"
    )
    dry_allowed_length: int = Field(default=0, ge=0, le=MAX_DRY_MATCH, description="0 is 2")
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
    def _drop_disabled_samplers(cls, fields: object) -> object:
        return without_disabled_samplers(fields) if isinstance(fields, dict) else fields


def build_sampling_params(
    parameters: SamplerFields, model: ServedModel, end_ids: frozenset[int]
) -> SamplingParams:
    check_vocabulary(parameters.logit_bias, model, "logit_bias")
    check_vocabulary(parameters.banned_tokens, model, "banned_tokens")
    check_vocabulary(parameters.allowed_tokens, model, "allowed_tokens")
    banned = frozenset(parameters.banned_tokens).union(end_ids if parameters.ban_eos_token else ())
    check_something_is_allowed(parameters.allowed_tokens, banned)

    defaults = model.text.sampling_defaults
    temperature = _or_default(parameters.temperature, defaults.temperature)
    top_k = _or_default(parameters.top_k, defaults.top_k)
    top_p = _or_default(parameters.top_p, defaults.top_p)
    is_greedy = temperature < _MIN_TEMPERATURE or top_p == 0
    return SamplingParams(
        temperature=0.0 if is_greedy else temperature,
        top_k=top_k if 0 < top_k < model.vocab_size else 0,
        top_p=top_p or 1.0,
        min_p=_or_default(parameters.min_p, defaults.min_p),
        repetition_penalty=_or_default(parameters.repetition_penalty, defaults.repetition_penalty),
        frequency_penalty=parameters.frequency_penalty,
        presence_penalty=parameters.presence_penalty,
        logit_bias=parameters.logit_bias,
        penalty_range=_range(parameters.penalty_range, model),
        repetition_decay=min(max(parameters.repetition_decay, 0), _MAX_DECAY),
        dry_multiplier=parameters.dry_multiplier,
        dry_base=parameters.dry_base or _DEFAULTS.dry_base,
        dry_allowed_length=parameters.dry_allowed_length or _DEFAULTS.dry_allowed_length,
        dry_range=_range(parameters.dry_range, model),
        dry_breakers=_breakers(parameters, model, end_ids) if parameters.dry_multiplier else (),
        banned_tokens=banned,
        allowed_tokens=tuple(parameters.allowed_tokens),
        smoothing_factor=parameters.smoothing_factor,
        top_a=parameters.top_a,
        tfs=parameters.tfs,
        typical=parameters.typical,
        temperature_last=parameters.temperature_last,
        min_temperature=parameters.min_temp,
        max_temperature=parameters.max_temp,
        temperature_exponent=parameters.temp_exponent,
        xtc_probability=parameters.xtc_probability,
        xtc_threshold=parameters.xtc_threshold,
        xtc_spared=_xtc_exempt_tokens(model, end_ids) if parameters.xtc_probability else b"",
    )


def check_something_is_allowed(allowed: list[int], banned: frozenset[int]) -> None:
    if allowed and banned.issuperset(allowed):
        raise ApiError(
            "Every token in allowed_tokens is also banned, which leaves none to sample.",
            param="allowed_tokens",
            code="invalid_value",
        )


def _range(tokens: int, model: ServedModel) -> int:
    return tokens if 0 < tokens < model.max_seq_len else 0


def _breakers(parameters: SamplerFields, model: ServedModel, end_ids: frozenset[int]) -> tuple[int, ...]:
    ids = set() if parameters.dry_sequence_breakers else set(end_ids)
    for text in filter(None, set(parameters.dry_sequence_breakers or _DEFAULT_BREAKERS)):
        ids.update(_last_tokens(text, model.text.tokenizer))
    return tuple(sorted(ids))


def _last_tokens(text: str, tokenizer: Tokenizer) -> list[int]:
    """Some tokenizers encode a string differently at the start of a text and after a word."""
    after_word = tokenizer.encode_raw("a" + text)[-1:]
    own = [token for token in after_word if text.encode().endswith(tokenizer.piece(token))]
    return tokenizer.encode_raw(text)[-1:] + own


def _xtc_exempt_tokens(model: ServedModel, end_ids: frozenset[int]) -> bytes:
    """XTC must keep line breaks and end tokens, or the text would never end."""
    tokenizer = model.text.tokenizer
    spared = end_ids.union(tokenizer.special_ids, tokenizer.line_break_ids)
    return pack_ids(token for token in spared if token < model.vocab_size)


Value = TypeVar("Value")


def _or_default(value: Value | None, default: Value) -> Value:
    return default if value is None else value
