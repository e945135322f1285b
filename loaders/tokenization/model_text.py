"""Loads a model's tokenizer, chat templates, EOS tokens and sampling defaults."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from loaders.checkpoint.gguf_file import is_gguf, open_gguf
from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_optional_json
from loaders.models.spec import Family, OutputFormat
from loaders.settings.model import ModelSettings
from loaders.tokenization.chat_template import ChatTemplate, render_sample_tool_call
from loaders.tokenization.control_tokens import ControlTokens
from loaders.tokenization.gguf_tokenizer import load_gguf_tokenizer
from loaders.tokenization.gguf_vocabulary import GgufVocabulary
from loaders.tokenization.infilling import Infilling, find_infilling
from loaders.tokenization.json_tokenizer import load_json_tokenizer
from loaders.tokenization.role_rules import RoleRules
from loaders.tokenization.sentencepiece_tokenizer import load_sentencepiece_tokenizer
from loaders.tokenization.template_choice import choose_template, choose_tool_template
from loaders.tokenization.tokenizer import Tokenizer
from loaders.tokenization.tokenizer_config import TokenizerConfig, read_tokenizer_config

logger = logging.getLogger(__name__)

# Gemma, Phi-3, Llama 3, Qwen and Command R end a turn with these, but many folders do not list them as EOS.
# One counts as EOS if the chat template writes it and the tokenizer has it as a single token.
_END_OF_TURN_TOKENS = ("<end_of_turn>", "<|end|>", "<|eot_id|>", "<|im_end|>", "<|END_OF_TURN_TOKEN|>")
_HARMONY_END_TOKENS = ("<|return|>", "<|call|>")
# A GGUF file names at most three end tokens, where generation_config.json had a list.
_GGUF_END_TOKENS = (*_END_OF_TURN_TOKENS, "<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<eos>")
_GGUF_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_NO_FAMILY = Family()


class SamplingDefaults(BaseModel, frozen=True, allow_inf_nan=False):
    """The values in generation_config.json, which apply where a request sets none."""

    temperature: float = Field(default=1.0, ge=0)
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1.0, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)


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
    def sample_tool_call(self) -> str:
        """A tool call as the template renders it, or an empty string if it does not support tools."""
        template = self.tool_template or self.template
        variables = {**self.default_variables, **self.forced_variables}
        return render_sample_tool_call(template, variables) if template else ""

    @cached_property
    def role_rules(self) -> Mapping[ChatTemplate, RoleRules]:
        variables = {**self.default_variables, **self.forced_variables}
        templates = ((self.template, variables), (self.tool_template, {**variables, "tools": []}))
        return {template: RoleRules(template, given) for template, given in templates if template}


def load_model_text(
    folder: Path,
    settings: ModelSettings,
    templates_dir: Path,
    tokenizer: Tokenizer | None = None,
    family: Family = _NO_FAMILY,
) -> ModelText:
    """Does blocking I/O. Pass `tokenizer` to reuse one that was already loaded from this folder."""
    config = read_tokenizer_config(folder)
    tokenizer = tokenizer or load_tokenizer(folder, config)
    special_tokens = {
        role: tokenizer.piece(token_id).decode(errors="replace")
        for role, token_id in (("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id))
        if token_id is not None
    }
    template = choose_template(folder, config, settings.prompt_template, templates_dir)
    tool_template = choose_tool_template(folder, config, template)
    eos_ids = _read_eos_ids(folder, tokenizer) | _tokenizer_eos_ids(tokenizer, template)
    eos_ids |= _token_ids(tokenizer, *family.end_tokens)
    output_format = "harmony" if settings.tool_format == "harmony" else family.output_format
    if output_format == "harmony":
        if harmony_ids := _token_ids(tokenizer, *_HARMONY_END_TOKENS):
            # `<|end|>` closes only one message of a reply, such as its reasoning.
            eos_ids = (eos_ids | harmony_ids) - _token_ids(tokenizer, "<|end|>")
        _warn_of_reasoning_tags(settings)
    return ModelText(
        tokenizer=tokenizer,
        template=template,
        eos_token_ids=eos_ids,
        sampling_defaults=_read_sampling_defaults(folder),
        default_variables={**special_tokens, **config.named_tokens, **settings.template_vars_default},
        forced_variables=settings.template_vars_force,
        control_tokens=ControlTokens(tokenizer, (used.source for used in (template, tool_template) if used)),
        tool_template=tool_template,
        output_format=output_format,
    )


def _tokenizer_eos_ids(tokenizer: Tokenizer, template: ChatTemplate | None) -> set[int]:
    ids = set() if tokenizer.eos_id is None else {tokenizer.eos_id}
    written = (text for text in _END_OF_TURN_TOKENS if template and text in template.source)
    return ids | _token_ids(tokenizer, *written)


def _token_ids(tokenizer: Tokenizer, *texts: str) -> set[int]:
    return {token_id for text in texts if (token_id := tokenizer.token_id(text)) is not None}


def _warn_of_reasoning_tags(settings: ModelSettings) -> None:
    for key in ("reasoning_start_token", "reasoning_end_token", "start_in_reasoning"):
        if getattr(settings, key) != ModelSettings.model_fields[key].default:
            logger.warning(
                "%s is ignored for %s, whose channels mark its reasoning.", key, settings.served_id
            )


def load_tokenizer(folder: Path, config: TokenizerConfig) -> Tokenizer:
    if is_gguf(folder):
        return load_gguf_tokenizer(GgufVocabulary(open_gguf(folder)), config)
    if os.path.lexists(path := folder / "tokenizer.json"):
        return load_json_tokenizer(path, config)
    if os.path.lexists(path := folder / "tokenizer.model"):
        return load_sentencepiece_tokenizer(path, config)
    remedy = "Copy one from the model's repository."
    if os.path.lexists(folder / "tekken.json"):
        remedy = "gpuloom does not read Mistral's tekken.json. Use a copy of the model with tokenizer.json."
    raise ModelFolderError(f"{folder} has neither tokenizer.json nor tokenizer.model. {remedy}")


def _read_sampling_defaults(folder: Path) -> SamplingDefaults:
    if is_gguf(folder):
        path, stored = folder, open_gguf(folder).read_keys("general.sampling.", dict[str, Any])
        keys = {name: _GGUF_SAMPLING_KEYS.get(name, name) for name in SamplingDefaults.model_fields}
        values = {name: stored[key] for name, key in keys.items() if key in stored}
    else:
        values = read_optional_json(path := folder / "generation_config.json")
    if values.get("do_sample") is False:
        values["temperature"] = 0.0
    try:
        return SamplingDefaults.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key, value = problem["loc"][0], problem["input"]
        raise ModelFolderError(f"{path}: {key} is {value!r}. {problem['msg']}.") from error


def _read_eos_ids(folder: Path, tokenizer: Tokenizer) -> frozenset[int]:
    """Collects `eos_token_id` from config.json and generation_config.json. Each may be an id or a list."""
    if is_gguf(folder):
        by_name = _token_ids(tokenizer, *_GGUF_END_TOKENS) & tokenizer.added_tokens.keys()
        return frozenset(GgufVocabulary(open_gguf(folder)).end_ids | by_name)
    ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        value = read_optional_json(path).get("eos_token_id")
        listed = value if isinstance(value, list) else [] if value is None else [value]
        if any(type(token_id) is not int for token_id in listed):
            raise ModelFolderError(f"{path}: eos_token_id is {value!r}. It must be an id or a list of ids.")
        ids.update(token_id for token_id in listed if token_id >= 0)
    return frozenset(ids)
