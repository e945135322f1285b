"""How each family marks the reasoning and the answer in a reply, and how its template takes them back."""

from collections.abc import Mapping
from dataclasses import dataclass

from endpoints.generation.parsers import cohere, gemma4, harmony, muse_glimmer
from endpoints.generation.parsers.channels import Channels
from loaders.models.spec import OutputFormat


@dataclass(frozen=True)
class ReplyFormat:
    channels: Channels | None = None  # They have reasoning tags of their own, which no setting changes.
    reasoning_tags: tuple[str, str] = ("<think>", "</think>")
    reopens_reasoning: bool = False  # The model may reason again after it has begun to answer.
    answer_tags: tuple[str, str] | None = None
    reasoning_efforts: tuple[str, ...] = ()  # The model knows only these, though its template writes any.
    reasoning_field: str | None = None  # The template reads this in place of `reasoning_content`.
    reasoning_in_content: bool = False  # A template that names the tags has no field for reasoning.
    folds_preamble: bool = False  # The template has no place for the text that came with a call.


_EFFORTS = ("low", "medium", "high")
REPLY_FORMATS: Mapping[OutputFormat | None, ReplyFormat] = {
    None: ReplyFormat(),
    "think": ReplyFormat(),
    "mistral": ReplyFormat(reasoning_tags=("[THINK]", "[/THINK]"), reasoning_in_content=True),
    "gemma4": ReplyFormat(reasoning_tags=gemma4.REASONING_TAGS, reopens_reasoning=True, folds_preamble=True),
    "cohere": ReplyFormat(
        reasoning_tags=cohere.REASONING_TAGS,
        answer_tags=cohere.ANSWER_TAGS,
        reasoning_field="tool_plan",
        folds_preamble=True,
    ),
    "harmony": ReplyFormat(
        harmony.CHANNELS, reasoning_efforts=_EFFORTS, reasoning_field="thinking", folds_preamble=True
    ),
    "muse_glimmer": ReplyFormat(muse_glimmer.CHANNELS, reasoning_efforts=_EFFORTS, folds_preamble=True),
}
