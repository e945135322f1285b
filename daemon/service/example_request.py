"""The first request that the log suggests, once a model serves."""

import json
import re
import shlex
from pathlib import Path

from endpoints.http.keys import Keys


def example_request(url: str, model_id: str, is_chat: bool, keys: Keys | None, keys_file: Path) -> str:
    """Returns a first request that the user can paste into a shell."""
    body: dict[str, object] = {"model": model_id, "max_tokens": 64}
    if is_chat:
        route, body["messages"] = "chat/completions", [{"role": "user", "content": "Say hello."}]
    else:
        route, body["prompt"] = "completions", "Once upon a time"
    words = ["curl", shlex.quote(f"{url}/v1/{route}"), "-H 'Content-Type: application/json'"]
    if keys:
        words.append(f'-H "Authorization: Bearer {_key_expression(keys, keys_file)}"')
    return " ".join([*words, "-d", shlex.quote(json.dumps(body))])


def _key_expression(keys: Keys, keys_file: Path) -> str:
    """The command is logged, so it reads the key from the file instead of containing it."""
    # An API key may be limited to other models. The admin key never is.
    needs_admin = any(limits.models is not None for limits in keys.limits.values())
    candidates = (keys.admin_key,) if needs_admin else (*keys.api_keys, keys.admin_key)
    if not all(re.fullmatch("[0-9a-f]{32}", key) for key in candidates):
        return "$API_KEY"
    filters = ["grep -Eo 'admin_key.*'"] * needs_admin + ["grep -Eo '[0-9a-f]{32}'", "head -1"]
    return f"$(grep -Eo '^[^#]*' {shlex.quote(str(keys_file))} | {' | '.join(filters)})"
