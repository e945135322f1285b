"""Chooses a model's chat template."""

import logging
import os
from pathlib import Path

from loaders.errors import ModelFolderError
from loaders.files.model_folder import read_text
from loaders.tokenization.builtin_templates import BUILTIN_TEMPLATES
from loaders.tokenization.chat_template import ChatTemplate, ChatTemplateError
from loaders.tokenization.tokenizer_config import TokenizerConfig

logger = logging.getLogger(__name__)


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
    if source := BUILTIN_TEMPLATES.get(name.lower()):
        return ChatTemplate(name.lower(), source, from_model=False)
    known = ", ".join(dict.fromkeys([*files, *model_names, *BUILTIN_TEMPLATES]))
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
    return sorted(name for name in {*_templates_in(templates_dir), *BUILTIN_TEMPLATES} if name.isprintable())


def _templates_in(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("*.jinja"))}
