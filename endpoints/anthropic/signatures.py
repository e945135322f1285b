"""Clients send a thinking block's signature back unchanged, so it can carry reasoning that is not shown."""

from base64 import b64decode, b64encode

_PREFIX = "gpuloom:"  # Some clients discard a block whose signature is empty.


def make_signature(hidden_reasoning: str) -> str:
    return _PREFIX + b64encode(hidden_reasoning.encode()).decode()


def read_signature(signature: str) -> str:
    """Returns the hidden reasoning. Another server's signature, or a damaged one, has none."""
    try:
        return b64decode(signature.removeprefix(_PREFIX)).decode() if signature.startswith(_PREFIX) else ""
    except ValueError:
        return ""
