"""Learns how a chat template writes a tool call, by having it write one."""

from collections.abc import Mapping
from typing import Any

from loaders.text.chat_template import ChatTemplate, ChatTemplateError

SAMPLE_NAME = "find_sample"
SAMPLE_ARGUMENTS = {"place": "Oslo"}


def write_sample_call(template: ChatTemplate, variables: Mapping[str, Any]) -> str:
    """The assistant's turn, or "" if the template leaves out the tool or the call."""
    properties = {"place": {"type": "string", "description": "Where to look."}}
    parameters = {"type": "object", "properties": properties, "required": ["place"]}
    function = {"name": SAMPLE_NAME, "description": "Finds a sample.", "parameters": parameters}
    variables = {**variables, "tools": [{"type": "function", "function": function}]}
    called = {"name": SAMPLE_NAME, "arguments": SAMPLE_ARGUMENTS}
    question = {"role": "user", "content": "Hello"}
    call = {"id": "sample123", "type": "function", "function": called}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    try:
        asked = template.render([question], variables | {"add_generation_prompt": True})
        answered = template.render([question, answer], variables | {"add_generation_prompt": False})
    except ChatTemplateError:
        return ""
    differences = (
        place for place, pair in enumerate(zip(asked, answered, strict=False)) if len(set(pair)) > 1
    )
    shared = asked[: next(differences, len(asked))]
    if shared != asked:  # `<think>` in one and `<tool_call>` in the other part in the middle of a marker
        shared = shared[: max(0, shared.rfind("<"), shared.rfind("["))]
    turn = answered[len(shared) :]
    return turn if SAMPLE_NAME in asked and SAMPLE_NAME in turn else ""
