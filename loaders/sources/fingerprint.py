"""Identifies one version of a model's weights and tokenizer, without reading them."""

import contextlib
from pathlib import Path
from typing import NamedTuple

# Chat templates, generation defaults and tabby_config.yml are left out: a running model takes them up.
_PATTERNS = (
    *("*.safetensors", "*.bin", "*.index.json", "config.json", "*quant*_config.json"),
    *("tokenizer*", "*.model", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("modules.json", "*sentence*.json", "[0-9]*_*/*"),  # sentence-transformers, with folders like 1_Pooling
)


class Fingerprint(NamedTuple):
    folder: Path  # with links resolved, so that repointing a link does not change what is read from it
    files: frozenset[tuple[Path, Path, int, int]]  # each file's path, resolved path, size and mtime


def take_fingerprint(folder: Path) -> Fingerprint:
    """Blocks. A file that cannot be read is left out, and whoever needs it reports the error."""
    folder, files = folder.resolve(), set()
    for pattern in _PATTERNS:
        for path in folder.glob(pattern):
            with contextlib.suppress(OSError):
                status = path.stat()
                files.add((path, path.resolve(), status.st_size, status.st_mtime_ns))
    return Fingerprint(folder, frozenset(files))
