"""Packs reasoning into a field that clients send back unread: `encrypted_content`, or a `signature`.

It is only encoded, since a client may ask for the same text in the clear.
"""

from base64 import b64decode, b64encode

_PREFIX = "gpuloom:"  # It also keeps a signature from being empty, as some clients discard such a block.


def pack_reasoning(text: str) -> str:
    return _PREFIX + b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Returns "" for another server's value, and raises ValueError if one of ours is damaged."""
    if not packed.startswith(_PREFIX):
        return ""
    return b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
