"""Checks that a draft model's token ids mean the same as the target model's."""

import re
from pathlib import Path

from loaders.errors import ModelFolderError
from loaders.tokenization.tokenizer import Tokenizer

_MAX_ADDED_TOKENS = 1024
_MARKER = re.compile(rb"<.+>|\[.+\]")  # such as <think>, which is added but not flagged as special
_REMEDY = "Choose a draft of the same family, or set draft_mode: ngram."


def check_same_vocabulary(target: Tokenizer, draft: Tokenizer, draft_folder: Path) -> None:
    """Special and added tokens may differ, since that only makes the target reject more draft tokens."""
    special_ids = target.special_ids | draft.special_ids
    for token_id, (piece, draft_piece) in enumerate(zip(target.pieces, draft.pieces, strict=False)):
        if piece == draft_piece or token_id in special_ids or not (piece and draft_piece):
            continue
        if not (_MARKER.fullmatch(piece) and _MARKER.fullmatch(draft_piece)):
            raise ModelFolderError(
                f"The draft {draft_folder} has another tokenizer than the model: token {token_id} is "
                f"{draft_piece.decode(errors='replace')!r:.40} in the draft and "
                f"{piece.decode(errors='replace')!r:.40} in the model. {_REMEDY}"
            )
    count, draft_count = (
        sum(bool(piece) and token_id not in special_ids for token_id, piece in enumerate(pieces))
        for pieces in (target.pieces, draft.pieces)
    )
    if abs(count - draft_count) > _MAX_ADDED_TOKENS:
        raise ModelFolderError(
            f"The draft {draft_folder} has another tokenizer than the model: it has {draft_count:,} "
            f"ordinary tokens, and the model has {count:,}. {_REMEDY}"
        )
