"""The rules of one request. They cross the process boundary as msgpack."""

import msgspec


class Reasoning(msgspec.Struct, frozen=True, omit_defaults=True):
    start: str
    end: str
    is_open: bool  # the output begins inside it
    budget_tokens: int | None = None
    closing_ids: list[int] = []  # forced once the budget is spent; their text ends with `end`


class Rules(msgspec.Struct, frozen=True, omit_defaults=True):
    grammar: str = ""  # in llguidance's Lark. It binds what follows the reasoning
    banned_strings: list[str] = []
    reasoning: Reasoning | None = None
    opens_text: bool = False  # the client is not shown a space that the tokenizer puts before a text
