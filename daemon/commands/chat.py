"""`gpuloom chat`: talk to a running daemon."""

import sys
from typing import Annotated

import typer

from daemon.commands.options import ApiKeyOption, ConfigOption, UrlOption


def chat(
    config: ConfigOption = None,
    url: UrlOption = None,
    api_key: ApiKeyOption = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that the server lists.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message to begin with.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The maximum tokens per answer.")] = None,
) -> None:
    """Chat with a served model. Each line, typed or piped, is one message."""
    from daemon.console.client import ServerError
    from daemon.console.conversation import Conversation, first_model, piped_questions, typed_questions
    from daemon.console.text import one_line, show
    from daemon.target import find_target

    target = find_target(config, url, api_key)
    model = model or first_model(target)
    conversation = Conversation(target, model, system, max_tokens)
    is_typed = sys.stdin.isatty()
    if is_typed:
        show(f"Chatting with {one_line(model)}. Ctrl-C stops an answer, and Ctrl-D leaves.", sys.stderr)
    for question in filter(str.strip, typed_questions() if is_typed else piped_questions()):
        try:
            conversation.ask(question)
        except ServerError as error:
            if not is_typed:
                raise
            show(f"error: {error}", sys.stderr)
