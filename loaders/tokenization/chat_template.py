"""Renders a conversation with a Hugging Face chat template, in Jinja's sandbox."""

import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2 import nodes
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from loaders.errors import GpuloomError

MAX_CHARACTERS = 2**22
SAMPLE_NAME = "find_sample"
SAMPLE_ARGUMENTS = {"place": "Oslo"}
# Marks the end of the last message. The trailing space reveals whether the template trims messages.
_END_MARKER = "\ue000open end\ue000 "
_MAX_CPU_S = 10  # Some templates look at every later message for each message.
_PIECES_PER_CLOCK_READ = 64
_SAMPLE_TEXT = "70400407"  # No filter of a template changes digits.
_LIMIT_VARIABLE = "max characters"  # A template cannot spell this name.


class ChatTemplateError(GpuloomError):
    """A template does not compile, or will not render a conversation."""


class PromptTooLongError(ChatTemplateError):
    """Rendering was stopped, because the text grew past its limit."""


class ChatTemplate:
    def __init__(self, name: str, source: str, *, from_model: bool) -> None:
        self.name = name
        self.source = source
        # A model's own template writes BOS if the model needs it. A generic one leaves that to the tokenizer.
        self.from_model = from_model
        environment = _make_environment()
        try:
            tree = environment.parse(source)
            self.variables = frozenset(jinja2.meta.find_undeclared_variables(tree))
            self.stop_strings = _declared_stop_strings(tree)
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ChatTemplateError(
                f"The chat template {name} does not compile: line {error.lineno}: {error.message}"
            ) from error

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        max_characters: int = MAX_CHARACTERS,
    ) -> str:
        """Stops at `max_characters`, since a template may repeat a variable for every message."""
        messages = [
            _with_arguments(message) if message.get("tool_calls") else message for message in messages
        ]
        if self._needs_parts:
            messages = [{**message, "content": _as_parts(message["content"])} for message in messages]
        return self._render(messages, variables, max_characters)

    @cached_property
    def image_text(self) -> str:
        """What the template writes for an image in a user's message."""
        text = _as_parts(_SAMPLE_TEXT)
        return "".join(self._render_question([*text, {"type": "image"}, *text]).split(_SAMPLE_TEXT)[1:2])

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of vision models write nothing for a content that is a string."""
        takes_string = _SAMPLE_TEXT in self._render_question(_SAMPLE_TEXT)
        return not takes_string and _SAMPLE_TEXT in self._render_question(_as_parts(_SAMPLE_TEXT))

    def _render_question(self, content: object) -> str:
        variables = {"bos_token": "", "eos_token": "", "add_generation_prompt": False}
        try:
            return self._render([{"role": "user", "content": content}], variables, MAX_CHARACTERS)
        except ChatTemplateError:
            return ""

    def _render(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], max_characters: int
    ) -> str:
        context = {"tools": None, "documents": None, **variables, _LIMIT_VARIABLE: max_characters}
        try:
            return _join_within(self._template.generate(context, messages=messages), max_characters)
        except PromptTooLongError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise ChatTemplateError(f"The chat template {self.name} refused the messages: {error}") from error

    def render_continuation(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        max_characters: int = MAX_CHARACTERS,
    ) -> str:
        """Renders up to the end of the last message's content, like `continue_final_message`."""
        *earlier, last = messages
        content = last["content"]
        marked = content + (_END_MARKER if isinstance(content, str) else _as_parts(_END_MARKER))
        text = self.render([*earlier, {**last, "content": marked}], variables, max_characters)
        end = text.rfind(_END_MARKER.rstrip())
        if end < 0:
            raise ChatTemplateError(f"The chat template {self.name} leaves out the message to be continued.")
        return text[:end] if text.startswith(_END_MARKER, end) else text[:end].rstrip()


class _Arguments(dict[str, Any]):
    """Most templates take a call's arguments as an object. DeepSeek's append them to a string, as JSON."""

    def __radd__(self, text: str) -> str:
        return text + json.dumps(self, ensure_ascii=False)


def _with_arguments(message: Mapping[str, Any]) -> Mapping[str, Any]:
    calls = [
        call | {"function": call["function"] | {"arguments": _Arguments(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's tokens for training, and does not change the text."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares this as a set

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _make_environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _join_within(pieces: Iterable[str], max_characters: int) -> str:
    taken, characters, deadline_s = [], 0, time.thread_time() + _MAX_CPU_S
    for count, piece in enumerate(pieces, 1):
        if (characters := characters + len(piece)) > max_characters:
            raise PromptTooLongError(f"The chat template writes more than {max_characters} characters.")
        if count % _PIECES_PER_CLOCK_READ == 0 and time.thread_time() > deadline_s:
            raise TimeoutError(f"it needs more than {_MAX_CPU_S} s for them. Send fewer.")
        taken.append(piece)
    return "".join(taken)


@jinja2.pass_context
def _to_json(
    context: Context,
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None:
        return encoder.encode(value)
    # Indentation can make a deeply nested value a hundred times as long.
    return _join_within(encoder.iterencode(value), context[_LIMIT_VARIABLE])


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _declared_stop_strings(tree: nodes.Template) -> tuple[str, ...]:
    """Templates written for TabbyAPI may `{% set stop_strings = [...] %}` at their top level."""
    for node in tree.body:
        match node:
            case nodes.Assign(target=nodes.Name(name="stop_strings"), node=nodes.List(items=items)):
                values = (item.value for item in items if isinstance(item, nodes.Const))
                return tuple(value for value in values if isinstance(value, str) and value)
    return ()


class ToolSample(NamedTuple):
    """Reveals a model's tool-call format. A part is empty if the template does not name the tool in it."""

    instructions: str = ""  # The prompt of a question with one tool.
    call: str = ""  # The assistant's turn that calls it.
    uses_metadata: bool = False  # As in GLM-4's, a turn's `metadata` names the tool, instead of `tool_calls`.


def render_tool_sample(template: ChatTemplate, variables: Mapping[str, Any]) -> ToolSample:
    properties = {"place": {"type": "string", "description": "Where to look."}}
    parameters = {"type": "object", "properties": properties, "required": ["place"]}
    function = {"name": SAMPLE_NAME, "description": "Finds a sample.", "parameters": parameters}
    variables = {**variables, "tools": [{"type": "function", "function": function}]}
    called = {"name": SAMPLE_NAME, "arguments": SAMPLE_ARGUMENTS}
    question = {"role": "user", "content": "Hello"}
    call = {"id": "sample123", "type": "function", "function": called}

    def render(*answer: Mapping[str, Any]) -> str:
        try:
            return template.render([question, *answer], variables | {"add_generation_prompt": not answer})
        except ChatTemplateError:
            return ""

    if not (asked := render()):
        return ToolSample()
    instructions = asked if SAMPLE_NAME in asked else ""
    for answer in (
        {"content": "", "tool_calls": [call]},
        {"content": json.dumps(SAMPLE_ARGUMENTS), "metadata": SAMPLE_NAME},
    ):
        if SAMPLE_NAME in (turn := _last_turn(asked, render({"role": "assistant", **answer}))):
            return ToolSample(instructions, turn, uses_metadata="metadata" in answer)
    return ToolSample(instructions)


def _last_turn(asked: str, answered: str) -> str:
    shared = os.path.commonprefix([asked, answered])  # noqa: RUF071 - these are not paths
    if len(shared) < min(len(asked), len(answered)):  # `<think>` and `<tool_call>` diverge inside a marker
        shared = shared[: max(0, shared.rfind("<"), shared.rfind("["))]
    return answered[len(shared) :]
