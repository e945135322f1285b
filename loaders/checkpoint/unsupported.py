"""Recognises formats that gpuloom does not read, and says what to download instead."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from loaders.checkpoint.weight_files import list_tensors
from loaders.errors import ModelFolderError
from loaders.models.weight_format import DOWNLOAD_ADVICE

# A tensor that only this format has, by the end of its name.
_MARKS: Mapping[str, str] = {
    ".q_invperm": "EXL2",
    ".trellis": "EXL3",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".W_q": "HQQ",
    ".biases": "MLX",
}


def foreign_format_error(source: object, format_name: str) -> ModelFolderError:
    return ModelFolderError(
        f"{source} holds {format_name} weights, which gpuloom does not read. {DOWNLOAD_ADVICE}."
    )


def refuse_gguf(source: object, file_names: Iterable[str]) -> None:
    suffixes = {Path(name).suffix.lower() for name in file_names}
    if ".gguf" in suffixes and suffixes.isdisjoint((".safetensors", ".bin")):
        raise foreign_format_error(source, "GGUF")


def refuse_foreign_tensors(folder: Path, tensor_names: Iterable[str]) -> None:
    marks = tuple(_MARKS)
    if marked := next((name for name in tensor_names if name.endswith(marks)), None):
        raise foreign_format_error(folder, next(_MARKS[mark] for mark in marks if marked.endswith(mark)))


def refuse_foreign_folder(folder: Path) -> None:
    """For formats that config.json does not declare. It is quick enough for a plan."""
    # GGUF repositories keep each large variant in a folder of its own.
    refuse_gguf(folder, (path.name for path in (*folder.glob("*"), *folder.glob("*/*.gguf"))))
    if converted := min(folder.glob("output*.safetensors"), default=None):  # as ExLlamaV2 names them
        names: Iterable[str] = ()
        with suppress(ModelFolderError):  # a load reports it
            names = list_tensors(converted)
        refuse_foreign_tensors(folder, names)
