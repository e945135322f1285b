"""Every key that the config knows, including TabbyAPI's old and ignored ones, and suggestions for typos."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from daemon.config.schema import SECTIONS, keys_of
from loaders.settings.values import is_word, read_switch

Reader = Callable[[object], object]


@dataclass(frozen=True)
class IgnoredKey:
    """A TabbyAPI key that gpuloom does not act on. To implement one, move it from here to the schema."""

    instead: str  # What gpuloom does instead.
    # Invalid values raise ValueError already, so that implementing the key later breaks no file that loads.
    read: Reader = lambda value: value
    # These values ask for what gpuloom does anyway, so they get no warning.
    honoured: tuple[object, ...] = ()


def _switch(instead: str, honoured: bool = False) -> IgnoredKey:
    return IgnoredKey(instead, read_switch, (honoured,))


def _one_of(*words: str) -> Reader:
    def read(value: object) -> str:
        if not is_word(value, *words):
            raise ValueError(f"write one of {', '.join(words)}")
        return str(value).strip().lower()

    return read


_NO_HEADER = "only the start and end tokens are taken out of a reply"
_NO_SEQLOG = "logs go to the console only"
_OWN_ALLOCATOR = "torch's own allocator is used"

IGNORED_KEYS: Mapping[str, IgnoredKey] = {
    "network.disable_fetch_requests": _switch(
        "only network.fetch_image_urls lets a request's URLs be fetched", True
    ),
    "network.reasoning_suppress_header": IgnoredKey(_NO_HEADER),
    "model.backend": IgnoredKey("gpuloom's own engine runs the model"),
    "model.output_chunking": _switch("KV cache blocks are allocated as the output grows", True),
    "model.disable_output_chunking": _switch("KV cache blocks are allocated as the output grows"),
    "model.tensor_parallel_backend": IgnoredKey("the transport is automatic", _one_of("native", "nccl")),
    "model.reasoning_suppress_header": IgnoredKey(_NO_HEADER),
    "model.harmony": _switch("channels are parsed for gpt-oss, and wherever tool_format is harmony"),
    "model.muse_glimmer": _switch("channels are parsed for Muse Glimmer, and wherever tool_format names it"),
    "model.no_flash_attention": _switch("the attention kernel is chosen to suit the card"),
    "model.fasttensors": _switch("there is one loader, which streams weights"),
    "model.low_mem": _switch("there is one loader, which streams weights"),
    "draft_model.draft_gpu_split": IgnoredKey(
        "the whole draft model runs on each replica's last pipeline stage", honoured=([], "auto")
    ),
    "memory.cuda_malloc_async": _switch(_OWN_ALLOCATOR),
    "developer.unsafe_launch": _switch("no start-up check is skipped"),
    "developer.uvloop": IgnoredKey("the event loop is not a setting", read_switch),
    "developer.seqlog": _switch(_NO_SEQLOG),
    "developer.seqlog_server_url": IgnoredKey(_NO_SEQLOG),
    "developer.seqlog_api_key": IgnoredKey(_NO_SEQLOG),
}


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
    "model.memory": "memory",
}
# These TabbyAPI booleans duplicate another key of `model`, and are folded into that key.
SHORTHANDS = ("tensor_parallel", "gpu_split_auto", "force_enable_thinking")

KNOWN_KEYS = (
    *(f"{section}.{key}" for section in SECTIONS for key in keys_of(section)),
    *(f"model.{key}" for key in SHORTHANDS),
    *IGNORED_KEYS,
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
    "cpu_offload_gb": "expert_offload",
    "n_cpu_moe": "cpu_moe_offload_layers",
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
    if word == "swap_space":
        return "unknown key; memory.sysmem_kv_cache keeps evicted KV cache in host memory, and is in MiB"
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
