"""Tells from a hub repository's file names and JSON files whether gpuloom can serve it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from http import HTTPStatus
from pathlib import Path

from loaders.checkpoint.weight_files import native_format_error, unsupported_tensors_error
from loaders.models.quantization_config import SIDE_FILES

_WEIGHT_FILE = re.compile(r"[^/]+\.(safetensors|bin|pth)")
_LISTING_TIMEOUT_S = 10


@dataclass(frozen=True)
class Repository:
    """Every method may raise the errors of the hub client, and of whichever HTTP library it uses."""

    id: str
    files: Sequence[str] = ()  # empty if they could not be listed
    revision: str | None = None
    token: str | None = None
    commit: str | None = None  # what the revision stood for when the files were listed

    @classmethod
    def listed(cls, hub_id: str, revision: str | None = None, token: str | None = None) -> "Repository":
        from huggingface_hub import model_info

        try:
            info = model_info(hub_id, revision=revision, token=token, timeout=_LISTING_TIMEOUT_S)
        except Exception:  # The download that follows fails too, with a better message.
            return cls(hub_id, (), revision, token)
        return cls(hub_id, [file.rfilename for file in info.siblings or ()], revision, token, info.sha)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes of each file. Unlike `listed`, this raises if the hub does not list them."""
        from huggingface_hub import RepoFile, list_repo_tree

        tree = list_repo_tree(
            self.id, recursive=True, revision=self.commit or self.revision, token=self.token
        )
        return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}

    def read_range(self, file: str, offset: int, size: int) -> bytes:
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        url = hf_hub_url(self.id, file, revision=self.commit or self.revision)
        headers = build_hf_headers(token=self.token) | {"Range": f"bytes={offset}-{offset + size - 1}"}
        with get_session().stream(
            "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as reply:
            hf_raise_for_status(reply)
            # A mirror may ignore the range, and send the whole file.
            unwanted, content = 0 if reply.status_code == HTTPStatus.PARTIAL_CONTENT else offset, bytearray()
            for chunk in reply.iter_bytes():
                content += chunk[unwanted:]
                unwanted = max(0, unwanted - len(chunk))
                if len(content) >= size:
                    break
        return bytes(content[:size])

    def refuse_by_file_names(self) -> None:
        """Raises ModelFolderError for the formats that config.json does not declare."""
        weights = [name for name in self.files if _WEIGHT_FILE.fullmatch(name)]
        is_only_consolidated = bool(weights) and all(name.startswith("consolidated") for name in weights)
        if "params.json" in self.files and (is_only_consolidated or "config.json" not in self.files):
            raise native_format_error(self.id)
        # ExLlamaV2 names its files like this, but any model may, so the names of the tensors decide.
        converted = min((name for name in weights if fnmatch(name, "output*.safetensors")), default=None)
        if converted and (error := unsupported_tensors_error(Path(self.id), self._tensor_names(converted))):
            raise error

    def fetch_config(self, folder: Path | None = None) -> Path:
        """Downloads what a plan needs into `folder`, or else the hub's cache, and returns its folder."""
        from huggingface_hub import hf_hub_download

        # config.json comes last, since a cache that has it counts as enough for a plan.
        for name in (*(name for name in SIDE_FILES if name in self.files), "config.json"):
            path = hf_hub_download(self.id, name, revision=self.revision, token=self.token, local_dir=folder)
        return Path(path).parent

    def _tensor_names(self, file: str) -> list[str]:
        """Fetches only the file's header."""
        from huggingface_hub import parse_safetensors_file_metadata

        with suppress(Exception):  # A load reports a damaged file.
            header = parse_safetensors_file_metadata(self.id, file, revision=self.revision, token=self.token)
            return list(header.tensors)
        return []
