"""The fields of a request that hold its text to rules."""

from backends.guides.rules import Reasoning, Rules
from backends.served_model import ServedModel
from endpoints.body import Body


class RuleParameters(Body):
    pass


def make_rules(
    parameters: RuleParameters, model: ServedModel, tool_grammar: str = "", reasoning: Reasoning | None = None
) -> Rules | None:
    """`tool_grammar` is Lark, and takes the place of a format that the client asked for."""
    return None
