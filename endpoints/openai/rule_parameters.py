"""The fields of a request that hold its text to rules."""

from typing import Annotated, Any, Literal

import msgspec
from pydantic import AliasChoices, Field, PlainValidator, model_validator

from endpoints.body import Body

_MOST_BANNED_STRINGS = 4096
_LONGEST_BANNED_CHARACTERS = 256


def _read_banned_strings(value: Any) -> list[str]:
    strings = value if isinstance(value, list) else [value]
    if len(strings) > _MOST_BANNED_STRINGS:
        raise ValueError(f"Input should have at most {_MOST_BANNED_STRINGS} strings")
    if not all(isinstance(string, str) for string in strings):
        raise ValueError("Input should be a string or a list of strings")
    if any(len(string) > _LONGEST_BANNED_CHARACTERS for string in strings):
        raise ValueError(f"Each string should have at most {_LONGEST_BANNED_CHARACTERS} characters")
    return [string for string in strings if string]


def _read_schema(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = msgspec.json.decode(value.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Input should be JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError("Input should be a JSON Schema, as an object or as the text of one")
    return value


Schema = Annotated[dict[str, Any], PlainValidator(_read_schema, json_schema_input_type=dict[str, Any] | str)]


class ResponseFormat(Body):
    type: Literal["text", "json", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = Field(default=None, validation_alias=AliasChoices("json_schema", "schema"))

    @model_validator(mode="before")
    @classmethod
    def _need_type(cls, fields: object) -> object:
        """A bare schema in this place would otherwise pass for plain text."""
        if isinstance(fields, dict) and fields.get("type") is None and any(fields.values()):
            raise ValueError("Input should have a `type`: 'text', 'json_object' or 'json_schema'")
        return fields


class RuleParameters(Body):
    response_format: ResponseFormat = ResponseFormat()
    json_schema: Schema = Field(default={})
    regex_pattern: str = ""
    grammar_string: str = Field(default="", description="GBNF if it holds `::=`, else Lark")
    banned_strings: Annotated[
        list[str], PlainValidator(_read_banned_strings, json_schema_input_type=str | list[str])
    ] = Field(default=[])

    @property
    def has_format(self) -> bool:
        texts = self.json_schema or self.regex_pattern or self.grammar_string
        return bool(texts) or self.response_format.type != "text"
