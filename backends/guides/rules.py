"""The description of a request's constraint."""

import msgspec


class Reasoning(msgspec.Struct, frozen=True, omit_defaults=True):
    start: str  # the tags around the reasoning
    end: str
    is_open: bool  # whether the prompt already ends inside the reasoning
    budget_tokens: int | None = None
    closing_ids: list[int] = []  # forced once the budget is spent; their text ends with `end`


class Rules(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an output must obey. The worker builds a `Constraint` from it."""

    grammar: str = ""  # in llguidance's Lark; it applies to the answer after the reasoning
    banned_strings: list[str] = []
    reasoning: Reasoning | None = None
    opens_text: bool = False  # whether the tokenizer's prefix space will be stripped from the output
