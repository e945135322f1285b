"""The fields of a request that say how tokens are picked."""

from typing import Annotated

from pydantic import AliasChoices, Field, PlainValidator

from endpoints.body import Body
from endpoints.errors import quoted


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
    banned_tokens: Annotated[
        list[int], PlainValidator(_read_id_list, json_schema_input_type=list[int] | str)
    ] = Field(default=[], validation_alias=AliasChoices("banned_tokens", "custom_token_bans"))

    ban_eos_token: bool = Field(default=False, description="No end token is drawn")
    # These two pass only where they would change nothing, which depends on the model's defaults.
    temperature_last: bool = False
    penalty_range: int = Field(
        default=-1,
        validation_alias=AliasChoices(
            "penalty_range", "repetition_range", "repetition_penalty_range", "rep_pen_range"
        ),
    )
