"""Kobold's request fields, and their translation into a text completion."""

import sys
from typing import Any, Self

from pydantic import Field, model_validator

from endpoints.generation.parameters import CompletionParameters
from endpoints.generation.request import GenerationRequest
from endpoints.generation.validation import unsupported
from endpoints.http.body import Body, validate

# Values that mean "off", besides null.
_UNSUPPORTED = {"n": (1,), "logprobs": (False,), "echo": (False,), "images": ([],), "soft_prompt": ("",)}


class GenerationSelector(Body):
    genkey: str = Field(default="", max_length=256, description="The client's name for a generation")


class KoboldFields(GenerationSelector):
    """The samplers of /v1/completions work too."""

    prompt: str
    memory: str = Field(default="", description="Goes in front of the prompt")
    max_length: int | None = Field(default=None, ge=0, description="Unset or 0: the rest of the context")
    temperature: float = Field(default=1.0, ge=0, le=10)
    dynatemp_range: float = Field(default=0.0, ge=0, le=10, description="To either side of temperature")
    use_default_badwordsids: bool | None = Field(default=None, description="EOS is never sampled")
    sampler_seed: int | None = Field(default=None, ge=-1, lt=2**64)
    grammar: str | None = Field(default=None, description="GBNF")


class KoboldParameters(CompletionParameters, GenerationSelector):
    @model_validator(mode="after")
    def _fill_the_context(self) -> Self:
        """Any limit is later cut to the room that the prompt leaves."""
        self.max_tokens = self.max_tokens or sys.maxsize
        return self


def to_completion(fields: dict[str, Any]) -> GenerationRequest:
    """If a request sets both Kobold's name and ours for a field, ours wins.

    The names that Kobold shares with other servers are translated later, by `translate_spellings`.
    """
    kobold = validate(KoboldFields, fields)
    for name, off_values in _UNSUPPORTED.items():
        if fields.get(name) not in (None, *off_values):
            raise unsupported(name, fields[name], "Leave it out of a request to Kobold's routes.")
    merged = (("ban_eos_token", kobold.use_default_badwordsids), *fields.items())
    given = {name: value for name, value in merged if value is not None}
    return GenerationRequest(given | {"prompt": kobold.memory + kobold.prompt})
