"""Loads a model's tokenizer, chat templates, EOS tokens and sampling defaults."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel, Field, ValidationError

from loaders.errors import ModelFolderError
from loaders.models.spec import Family, OutputFormat
from loaders.settings.model import ModelSettings
from loaders.tokenization.chat_template import ChatTemplate, ToolSample, render_tool_sample
from loaders.tokenization.control_tokens import ControlTokens
from loaders.tokenization.infilling import Infilling, find_infilling
from loaders.tokenization.role_rules import RoleRules
from loaders.tokenization.template_choice import choose_template, choose_tool_template
from loaders.tokenization.tokenizer import Tokenizer
from loaders.tokenization.tokenizer_config import TokenizerConfig

logger = logging.getLogger(__name__)

# Gemma, Phi-3, Llama 3, Qwen and Command R end a turn with these, but many folders do not list them as EOS.
# One counts as EOS if the chat template writes it and the tokenizer has it as a single token.
END_OF_TURN_TOKENS = ("<end_of_turn>", "<|end|>", "<|eot_id|>", "<|im_end|>", "<|END_OF_TURN_TOKEN|>")
# In a format with channels, the first token closes only one message, and the others end the reply.
CHANNEL_END_TOKENS: Mapping[OutputFormat | None, tuple[str, ...]] = {
    "harmony": ("<|end|>", "<|return|>", "<|call|>"),
    "muse_glimmer": ("<|eom|>", "<|eot|>"),
}
_NO_FAMILY = Family()


class SamplingDefaults(BaseModel, frozen=True, allow_inf_nan=False):
    """The values in generation_config.json, which apply where a request sets none."""

    temperature: float = Field(default=1.0, ge=0)
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1.0, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)

    @classmethod
    def parse(cls, values: Mapping[str, Any], path: Path) -> "SamplingDefaults":
        """`path` is the file that an error names."""
        if values.get("do_sample") is False:
            values = {**values, "temperature": 0.0}
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            key, value = problem["loc"][0], problem["input"]
            raise ModelFolderError(f"{path}: {key} is {value!r}. {problem['msg']}.") from error


class TextSource(Protocol):
    """The part of a `ModelSource` that describes the model's text."""

    @property
    def path(self) -> Path: ...

    def read_tokenizer_config(self) -> TokenizerConfig: ...

    def load_tokenizer(self, config: TokenizerConfig) -> Tokenizer: ...

    def read_eos_ids(self, tokenizer: Tokenizer) -> frozenset[int]: ...

    def read_sampling_defaults(self) -> SamplingDefaults: ...


@dataclass(frozen=True)
class ModelText:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    eos_token_ids: frozenset[int]
    sampling_defaults: SamplingDefaults
    default_variables: Mapping[str, Any]  # A request's template variables override these, but not the next.
    forced_variables: Mapping[str, Any]
    control_tokens: ControlTokens
    tool_template: ChatTemplate | None = None  # replaces `template` in a request with tools
    output_format: OutputFormat | None = None

    @cached_property
    def infilling(self) -> Infilling | None:
        return find_infilling(self.tokenizer)

    @cached_property
    def tool_sample(self) -> ToolSample:
        template = self.tool_template or self.template
        variables = {**self.default_variables, **self.forced_variables}
        return render_tool_sample(template, variables) if template else ToolSample()

    @cached_property
    def role_rules(self) -> Mapping[ChatTemplate, RoleRules]:
        variables = {**self.default_variables, **self.forced_variables}
        templates = ((self.template, variables), (self.tool_template, {**variables, "tools": []}))
        return {template: RoleRules(template, given) for template, given in templates if template}


def load_model_text(
    source: TextSource,
    settings: ModelSettings,
    templates_dir: Path,
    tokenizer: Tokenizer | None = None,
    family: Family = _NO_FAMILY,
) -> ModelText:
    """Does blocking I/O. Pass `tokenizer` to reuse one that was already loaded from this source."""
    config = source.read_tokenizer_config()
    tokenizer = tokenizer or source.load_tokenizer(config)
    special_tokens = {
        role: tokenizer.piece(token_id).decode(errors="replace")
        for role, token_id in (("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id))
        if token_id is not None
    }
    template = choose_template(source.path, config, settings.prompt_template, templates_dir)
    tool_template = choose_tool_template(source.path, config, template)
    eos_ids = source.read_eos_ids(tokenizer) | _tokenizer_eos_ids(tokenizer, template)
    eos_ids |= token_ids(tokenizer, *family.end_tokens)
    output_format = next(
        (name for name in CHANNEL_END_TOKENS if name == settings.tool_format), family.output_format
    )
    if output_format in CHANNEL_END_TOKENS:
        message_end, *reply_ends = CHANNEL_END_TOKENS[output_format]
        if reply_end_ids := token_ids(tokenizer, *reply_ends):
            eos_ids = (eos_ids | reply_end_ids) - token_ids(tokenizer, message_end)
        _warn_of_reasoning_tags(settings)
    return ModelText(
        tokenizer=tokenizer,
        template=template,
        eos_token_ids=eos_ids,
        sampling_defaults=source.read_sampling_defaults(),
        default_variables={**special_tokens, **config.named_tokens, **settings.template_vars_default},
        forced_variables=settings.template_vars_force,
        control_tokens=ControlTokens(tokenizer, (used.source for used in (template, tool_template) if used)),
        tool_template=tool_template,
        output_format=output_format,
    )


def _tokenizer_eos_ids(tokenizer: Tokenizer, template: ChatTemplate | None) -> set[int]:
    ids = set() if tokenizer.eos_id is None else {tokenizer.eos_id}
    written = (text for text in END_OF_TURN_TOKENS if template and text in template.source)
    return ids | token_ids(tokenizer, *written)


def token_ids(tokenizer: Tokenizer, *texts: str) -> set[int]:
    return {token_id for text in texts if (token_id := tokenizer.token_id(text)) is not None}


def _warn_of_reasoning_tags(settings: ModelSettings) -> None:
    for key in ("reasoning_start_token", "reasoning_end_token", "start_in_reasoning"):
        if getattr(settings, key) != ModelSettings.model_fields[key].default:
            logger.warning(
                "%s is ignored for %s, whose channels mark its reasoning.", key, settings.served_id
            )
