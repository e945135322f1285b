"""Chooses a model's chat template: its own, a file in the templates folder, or a built-in one."""

import logging
import os
from pathlib import Path

from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_text
from loaders.tokenization.chat_template import ChatTemplate, ChatTemplateError
from loaders.tokenization.tokenizer_config import TokenizerConfig

logger = logging.getLogger(__name__)

# The built-in templates leave the first BOS to the tokenizer.
_SPLIT_SYSTEM = """\
{% set has_system = messages[0].role == 'system' %}
{% set turns = messages[1:] if has_system else messages %}
"""

_CHATML = r"""{% set stop_strings = ['<|im_end|>', '<|im_start|>'] %}
{% for message in messages %}
  {{- '<|im_start|>' ~ message.role ~ '\n' ~ message.content ~ '<|im_end|>\n' -}}
{% endfor %}
{% if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' -}}
{% endif %}
"""

_VICUNA = r"""{% if has_system %}
  {{- messages[0].content ~ ' ' -}}
{% else %}
  {{- 'A chat between a curious user and an artificial intelligence assistant. ' -}}
  {{- "The assistant gives helpful, detailed, and polite answers to the user's questions. " -}}
{% endif %}
{% for message in turns %}
  {{- message.role | upper ~ ': ' ~ message.content -}}
  {{- eos_token if message.role == 'assistant' else ' ' -}}
{% endfor %}
{% if add_generation_prompt %}
  {{- 'ASSISTANT:' -}}
{% endif %}
"""

_LLAMA2 = r"""{% set system = '<<SYS>>\n' ~ messages[0].content ~ '\n<</SYS>>\n\n' if has_system else '' %}
{% if not turns %}
  {{- '[INST] ' ~ system ~ ' [/INST]' -}}
{% endif %}
{% for message in turns %}
  {% set content = (system ~ message.content if loop.first else message.content) | trim %}
  {% if message.role == 'assistant' %}
    {{- ' ' ~ content ~ ' ' ~ eos_token -}}
  {% else %}
    {{- ('' if loop.first else bos_token) ~ '[INST] ' ~ content ~ ' [/INST]' -}}
  {% endif %}
{% endfor %}
"""

_ALPACA = r"""{% set stop_strings = ['### Instruction:', '### Response:'] %}
{% if has_system %}
  {{- messages[0].content ~ '\n\n' -}}
{% else %}
  {{- 'Below is an instruction that describes a task. ' -}}
  {{- 'Write a response that appropriately completes the request.\n\n' -}}
{% endif %}
{% for message in turns %}
  {{- '### Response:\n' if message.role == 'assistant' else '### Instruction:\n' -}}
  {{- message.content ~ '\n\n' -}}
{% endfor %}
{% if add_generation_prompt %}
  {{- '### Response:\n' -}}
{% endif %}
"""

_BUILTIN_TEMPLATES = {
    "alpaca": _SPLIT_SYSTEM + _ALPACA,
    "chatml": _CHATML,
    "llama2": _SPLIT_SYSTEM + _LLAMA2,
    "vicuna": _SPLIT_SYSTEM + _VICUNA,
}


def choose_template(
    folder: Path, config: TokenizerConfig, requested: str | None, templates_dir: Path
) -> ChatTemplate | None:
    """Returns the template that `prompt_template` names, or else the model's own, if it has one."""
    model_files = _templates_in(folder / "additional_chat_templates")
    if os.path.lexists(default_file := folder / "chat_template.jinja"):
        model_files["default"] = default_file

    def from_model(name: str) -> ChatTemplate:
        source = read_text(model_files[name]) if name in model_files else config.chat_templates[name]
        return ChatTemplate(name, source, from_model=True)

    model_names = list(dict.fromkeys([*config.chat_templates, *model_files]))
    if not requested:
        if (override := folder / "tabby_template.jinja").is_file():
            return ChatTemplate(override.stem, read_text(override), from_model=False)
        return from_model("default" if "default" in model_names else model_names[0]) if model_names else None

    # The name is looked up in a listing and never joined to a path, so it cannot leave the folder.
    name = requested.removesuffix(".jinja")
    files = _templates_in(templates_dir)
    if name in files:
        return ChatTemplate(name, read_text(files[name]), from_model=False)
    if name in model_names:
        return from_model(name)
    if source := _BUILTIN_TEMPLATES.get(name.lower()):
        return ChatTemplate(name.lower(), source, from_model=False)
    known = ", ".join(dict.fromkeys([*files, *model_names, *_BUILTIN_TEMPLATES]))
    raise ModelFolderError(
        f"prompt_template is {requested!r}, but there is no such template. "
        f"Use one of {known}, or put a .jinja file of that name in {templates_dir}."
    )


def choose_tool_template(
    folder: Path, config: TokenizerConfig, chosen: ChatTemplate | None
) -> ChatTemplate | None:
    """Returns the `tool_use` template that Hermes and Command R ship beside their default one."""
    if chosen is None or not (chosen.from_model and chosen.name == "default"):
        return None
    path = _templates_in(folder / "additional_chat_templates").get("tool_use")
    try:
        source = read_text(path) if path else config.chat_templates.get("tool_use")
        return ChatTemplate("tool_use", source, from_model=True) if source else None
    except (ChatTemplateError, ModelFolderError) as error:
        logger.warning("%s Tools get the default template.", error)
        return None


def list_templates(templates_dir: Path) -> list[str]:
    """Returns the names of the templates that any model can use."""
    return sorted(name for name in {*_templates_in(templates_dir), *_BUILTIN_TEMPLATES} if name.isprintable())


def _templates_in(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.jinja"))}
