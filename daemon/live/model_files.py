"""All that it takes from a model's folder to serve it. Reading blocks."""

import filecmp
from dataclasses import dataclass, replace
from pathlib import Path

from daemon.live.outline import Outline, read_outline
from daemon.live.wishes import Wishes
from loaders.checkpoint import Checkpoint, find_checkpoint
from loaders.model.draft_vocabulary import check_same_vocabulary
from loaders.text.model_text import ModelText, load_model_text, load_tokenizer
from loaders.text.tokenizer_config import read_tokenizer_config


@dataclass(frozen=True)
class ModelFiles:
    outline: Outline
    checkpoint: Checkpoint
    text: ModelText
    draft_checkpoint: Checkpoint | None = None


def read_files(wishes: Wishes, model_id: str, earlier: ModelFiles | None) -> ModelFiles:
    outline = read_outline(wishes.models[model_id], "everything")
    folder, settings = outline.folder, outline.settings
    checkpoint = find_checkpoint(folder, outline.architecture)
    if switched_to := wishes.templates.get(model_id):
        settings = settings.model_copy(update={"prompt_template": switched_to})
    # Reading a tokenizer holds the interpreter for a good part of a second, and with it every stream.
    known = earlier.outline.fingerprints if earlier else ()
    tokenizer = earlier.text.tokenizer if earlier and known[0] == outline.fingerprints[0] else None
    text = load_model_text(folder, settings, wishes.loaded.folder / "templates", tokenizer)
    if model_id in wishes.templates and switched_to is None:
        text = replace(text, template=None)
    draft_folder, draft = outline.draft_folder, outline.architecture.draft
    if draft_folder is None or draft is None:
        return ModelFiles(outline, checkpoint, text)
    draft_checkpoint = find_checkpoint(draft_folder, draft)
    if known != outline.fingerprints and not _share_tokenizer_file(folder, draft_folder):
        draft_tokenizer = load_tokenizer(draft_folder, read_tokenizer_config(draft_folder))
        check_same_vocabulary(text.tokenizer, draft_tokenizer, draft_folder)
    return ModelFiles(outline, checkpoint, text, draft_checkpoint)


def _share_tokenizer_file(folder: Path, other: Path) -> bool:
    same, _, _ = filecmp.cmpfiles(folder, other, ["tokenizer.json"], shallow=False)
    return bool(same)
