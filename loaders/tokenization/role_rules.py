"""Finds out which orders of roles a chat template takes, by rendering short sample conversations.

A sample is written with a letter for each message: System, User, Assistant, an assistant's Call, a Tool's
result, and an Empty reply. A lower-case letter is the message in question.
"""

import functools
from collections.abc import Mapping
from typing import Any, Literal

from loaders.tokenization.chat_template import SAMPLE_ARGUMENTS, SAMPLE_NAME, ChatTemplate, ChatTemplateError

SYSTEM_ROLES = ("system", "developer")

# What a message follows. "system" and "systems" are one and several system messages that open the chat.
Position = Literal["start", "system", "systems", "user", "assistant", "call", "tool"]

_SAMPLES: Mapping[tuple[Position, str], tuple[str, ...]] = {
    ("start", "system"): ("sU",),
    ("system", "system"): ("SsU",),
    ("systems", "system"): ("SsU", "SSsU"),
    # Some templates let a later system message replace the first.
    ("user", "system"): ("UsAU", "SUsAU"),
    ("assistant", "system"): ("UAsU", "SUAsU"),
    ("call", "system"): ("UAsU",),
    ("tool", "system"): ("UCTs", "SUCTs", "UAsU"),
    ("start", "assistant"): ("aU",),
    ("system", "assistant"): ("SaU",),
    ("systems", "assistant"): ("SaU",),
    ("assistant", "assistant"): ("UAaU",),
    ("user", "user"): ("Uu",),
    ("tool", "user"): ("UCTu",),
}
_ROLES = {"S": "system", "U": "user", "A": "assistant", "C": "assistant", "E": "assistant", "T": "tool"}
_CALL_ID = "sample123"


class RoleRules:
    """Each sample is rendered once, when it is first needed. Threads may share this."""

    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any]) -> None:
        self._template = template
        self._variables = {**variables, "add_generation_prompt": False}
        self._render = functools.cache(self._render_sample)
        self.allows = functools.cache(self._allows)

    def _allows(self, position: Position, role: str) -> bool:
        """A template that fails even without the message in question is taken to allow it."""
        samples = _SAMPLES.get((position, "system" if role in SYSTEM_ROLES else role), ())
        return not any(
            self._takes("".join(filter(str.isupper, sample))) and not self._takes(sample, role)
            for sample in samples
        )

    @property
    def needs_user_message(self) -> bool:
        return self._takes("SU") and not self._takes("S")

    @property
    def refuses_empty_reply(self) -> bool:
        return self._takes("UAU") and not self._takes("UEU")

    @property
    def rewrites_calls_before_user(self) -> bool:
        """Qwen's templates drop the reasoning of earlier calls once a user message follows them."""
        before, after = self._render("UCT", ""), self._render("UCTU", "")
        return before is not None and after is not None and not after.startswith(before)

    def _takes(self, sample: str, role: str = "") -> bool:
        """Some templates leave out a system message in silence, which counts as a refusal."""
        text = self._render(sample, role)
        systems = (index for index, letter in enumerate(sample) if letter in "Ss")
        return text is not None and all(_sample_text(index) in text for index in systems)

    def _render_sample(self, sample: str, role: str) -> str | None:
        messages = [_sample_message(letter, index, role) for index, letter in enumerate(sample)]
        try:
            return self._template.render(messages, self._variables)
        except ChatTemplateError:
            return None


def _sample_text(index: int) -> str:
    return f"7040{index}0407"  # No filter of a template changes digits.


def _sample_message(letter: str, index: int, role: str) -> dict[str, Any]:
    message = {"role": _ROLES.get(letter, role), "content": "" if letter in "CE" else _sample_text(index)}
    if letter == "C":
        function = {"name": SAMPLE_NAME, "arguments": SAMPLE_ARGUMENTS}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        return message | {"reasoning_content": _sample_text(index), "tool_calls": [call]}
    return message | {"tool_call_id": _CALL_ID, "name": SAMPLE_NAME} if letter == "T" else message
