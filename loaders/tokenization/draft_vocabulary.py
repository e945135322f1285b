"""Whether a draft's token ids mean what the main model's do."""

import re
from pathlib import Path

from loaders.errors import ModelFolderError
from loaders.tokenization.tokenizer import Tokenizer

_MOST_ADDED_TOKENS = 1024
_MARKER = re.compile(rb"<.+>|\[.+\]")  # as <think>: added to a vocabulary, but not marked as special
_REMEDY = "Choose a draft of the same family, or set draft_mode: ngram."


def check_same_vocabulary(main: Tokenizer, draft: Tokenizer, draft_folder: Path) -> None:
    """Special and added tokens may differ: the main model only rejects a few more guesses."""
    special_ids = main.special_ids | draft.special_ids
    for token_id, (own, drafted) in enumerate(zip(main.pieces, draft.pieces, strict=False)):
        if own == drafted or token_id in special_ids or not (own and drafted):
            continue
        if not (_MARKER.fullmatch(own) and _MARKER.fullmatch(drafted)):
            raise ModelFolderError(
                f"The draft {draft_folder} has another tokenizer than the model: token {token_id} is "
                f"{drafted.decode(errors='replace')!r:.40} in the draft and "
                f"{own.decode(errors='replace')!r:.40} in the model. {_REMEDY}"
            )
    own_count, drafted_count = (
        sum(bool(piece) and token_id not in special_ids for token_id, piece in enumerate(each.pieces))
        for each in (main, draft)
    )
    if abs(own_count - drafted_count) > _MOST_ADDED_TOKENS:
        raise ModelFolderError(
            f"The draft {draft_folder} has another tokenizer than the model: it has {drafted_count:,} "
            f"ordinary tokens, and the model has {own_count:,}. {_REMEDY}"
        )
