"""Everything about a model that concerns text rather than tensors."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from loaders.errors import ModelFolderError
from loaders.settings.model import ModelSettings
from loaders.tokenization.chat_template import ChatTemplate, write_sample_call
from loaders.tokenization.generation_config import SamplingDefaults, read_end_ids, read_sampling_defaults
from loaders.tokenization.json_tokenizer import load_json_tokenizer
from loaders.tokenization.sentencepiece_tokenizer import load_sentencepiece_tokenizer
from loaders.tokenization.template_choice import choose_template, choose_tool_template
from loaders.tokenization.tokenizer import Tokenizer
from loaders.tokenization.tokenizer_config import TokenizerConfig, read_tokenizer_config

# Gemma, Phi-3, Llama 3, Qwen and Command R close a turn with these, and many of their folders list them
# nowhere as an end. One counts if the chat template writes it and the tokenizer has it as one token.
_TURN_ENDS = ("<end_of_turn>", "<|end|>", "<|eot_id|>", "<|im_end|>", "<|END_OF_TURN_TOKEN|>")


@dataclass(frozen=True)
class ModelText:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    end_ids: frozenset[int]
    sampling_defaults: SamplingDefaults
    default_variables: Mapping[str, Any]  # for the template; a request's own rank between these two
    forced_variables: Mapping[str, Any]
    tool_template: ChatTemplate | None = None  # takes the other's place in a conversation with tools

    @cached_property
    def sample_call(self) -> str:
        """Empty if the template knows no tools."""
        template = self.tool_template or self.template
        variables = {**self.default_variables, **self.forced_variables}
        return write_sample_call(template, variables) if template else ""


def load_model_text(
    folder: Path, settings: ModelSettings, templates_dir: Path, tokenizer: Tokenizer | None = None
) -> ModelText:
    """Read a model folder's tokenizer, chat template and generation defaults. This blocks."""
    config = read_tokenizer_config(folder)
    tokenizer = tokenizer or load_tokenizer(folder, config)
    own_tokens = {
        role: tokenizer.piece(token_id).decode(errors="replace")
        for role, token_id in (("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id))
        if token_id is not None
    }
    template = choose_template(folder, config, settings.prompt_template, templates_dir)
    return ModelText(
        tokenizer=tokenizer,
        template=template,
        end_ids=read_end_ids(folder) | _tokenizer_end_ids(tokenizer, template),
        sampling_defaults=read_sampling_defaults(folder),
        default_variables={**own_tokens, **config.named_tokens, **settings.template_vars_default},
        forced_variables=settings.template_vars_force,
        tool_template=choose_tool_template(folder, config, template),
    )


def _tokenizer_end_ids(tokenizer: Tokenizer, template: ChatTemplate | None) -> set[int]:
    ids = set() if tokenizer.eos_id is None else {tokenizer.eos_id}
    for text in _TURN_ENDS:
        if template and text in template.source and (token_id := tokenizer.token_id(text)) is not None:
            ids.add(token_id)
    return ids


def load_tokenizer(folder: Path, config: TokenizerConfig) -> Tokenizer:
    if os.path.lexists(path := folder / "tokenizer.json"):
        return load_json_tokenizer(path, config)
    if os.path.lexists(path := folder / "tokenizer.model"):
        return load_sentencepiece_tokenizer(path, config)
    raise ModelFolderError(
        f"{folder} has neither tokenizer.json nor tokenizer.model. Copy one from the model's repository."
    )
