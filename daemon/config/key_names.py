"""Every name that a key has had, and the nearest one to a name that is not known."""

import difflib
from collections.abc import Iterable, Mapping

from daemon.config.inactive_keys import INACTIVE_KEYS
from daemon.config.schema import SECTIONS, keys_of

OLD_SPELLINGS: Mapping[str, str] = {
    "logging.prompt": "logging.log_prompt",
    "logging.generation_params": "logging.log_generation_params",
    "logging.requests": "logging.log_requests",
    "developer.cuda_malloc_backend": "memory.cuda_malloc_async",
    "embeddings.embeddings_model_dir": "embeddings.embedding_model_dir",
    "embeddings.embeddings_model_name": "embeddings.embedding_model_name",
}
# If both the old and the new key are set, the new one wins.
MOVED_KEYS: Mapping[str, str] = {
    "network.reasoning_parser": "model.reasoning",
    "network.reasoning_start_token": "model.reasoning_start_token",
    "network.reasoning_end_token": "model.reasoning_end_token",
}
SECTION_ALIASES: Mapping[str, str] = {
    "draft": "draft_model",
    "model.draft": "draft_model",
    "model.draft_model": "draft_model",
    "model.lora": "lora",
}
# These TabbyAPI booleans duplicate another key of `model`, and are folded into that key.
SHORTHANDS = ("tensor_parallel", "gpu_split_auto", "force_enable_thinking")

KNOWN_KEYS = (
    *(f"{section}.{key}" for section in SECTIONS for key in keys_of(section)),
    *(f"model.{key}" for key in SHORTHANDS),
    *INACTIVE_KEYS,
    *MOVED_KEYS,
)
KNOWN_SECTIONS = tuple(dict.fromkeys(key.partition(".")[0] for key in KNOWN_KEYS))

# Other servers' names for gpuloom's keys, which fuzzy matching would not find.
_FOREIGN_NAMES: Mapping[str, str] = {
    "name": "model_name",
    "model": "model_name",
    "path": "model_name",
    "model_path": "model_name",
    "served_model_name": "id",
    "max_model_len": "max_seq_len",
    "context_length": "max_seq_len",
    "ctx_size": "max_seq_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "chunk_size",
    "data_parallel_size": "replicas",
    "chat_template": "prompt_template",
    "tool_call_parser": "tool_format",
    "device": "gpus",
    "devices": "gpus",
}


def nearest(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    # Truncating bounds the time that the comparison takes. No key is anywhere near that long.
    matches = difflib.get_close_matches(word[:100], list(candidates), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def nearest_key(section: str | None, key: str) -> str | None:
    """Returns the dotted key that `key` is most likely a typo of. `section` is None at the top level."""
    word = key.strip().lower().replace("-", "_")
    if word in KNOWN_KEYS:
        return word
    if word in _FOREIGN_NAMES and section in (None, "model"):
        return f"model.{_FOREIGN_NAMES[word]}"
    here: dict[str, str] = {}
    anywhere: dict[str, str] = {}
    for dotted in KNOWN_KEYS:
        home, _, name = dotted.partition(".")
        (here if home == section else anywhere).setdefault(name, dotted)
    # A weak match counts only among the section's own keys.
    name_found = nearest(word, anywhere | here, cutoff=0.75) or nearest(word, here)
    return (anywhere | here)[name_found] if name_found else None


def advice_for_unknown(section: str | None, key: str) -> str:
    word = key.lower().replace("-", "_")
    if word in ("api_key", "api_keys", "admin_key"):
        return "keys do not go in the config; put them in api_tokens.yml"
    if word in ("log_level", "level"):
        return "unknown key; the variable GPULOOM_LOG_LEVEL sets the log level"
    sections = (*KNOWN_SECTIONS, "models")
    if section is None and (name := nearest(word, sections, cutoff=0.8)):
        return f"unknown section; did you mean {name}?"
    if section is not None and word in sections and word != section:
        return f"{word} is a section of its own; remove the indentation before it"
    dotted = nearest_key(section, key)
    if dotted is None:
        if section is None:
            return f"unknown section; the sections are {', '.join(SECTIONS)} and models"
        return "unknown key; docs/configuration.md lists them all"
    home, _, name = dotted.partition(".")
    if home == section:
        return f"unknown key; did you mean {name}?"
    if name == key:
        return f"this key belongs in the {home} section; indent it under `{home}:`"
    return f"unknown key; did you mean {name}, in the {home} section?"
