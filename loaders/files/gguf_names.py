"""Tells from file names which GGUF models a folder or a hub repository holds."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from loaders.errors import ModelFolderError
from loaders.files.model_folder import TRAINER_FILES

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q[0-9]|B?FP?(?:16|32)|[MN][XV]FP4)(?:_[A-Z0-9]+)*)(?=[-./]|$)",
    re.IGNORECASE,
)
# Image encoders, importance matrices and draft heads are published beside a model, in the same format.
_NOT_A_MODEL = re.compile(r"mmproj|^(?:mtp|dflash|eagle3|dspark)-|imatrix[^-]*$", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """Returns the names of all parts of the split set that `name` belongs to, or else only `name`."""
    if not (part := _PART.fullmatch(name)) or not int(part[3]):
        return [name]
    return [f"{part[1]}-{number:05}-of-{part[3]}{part[4]}" for number in range(1, int(part[3]) + 1)]


def split_quantization(name: str) -> tuple[str, str | None]:
    """Splits `REPO:QUANT` or `FOLDER:QUANT`."""
    source, _, quantization = name.rpartition(":")
    return (source, quantization) if source and quantization else (name, None)


def is_same_model(first: str, second: str) -> bool:
    """Compares two values of `model_name`. The case of a quantization does not matter."""
    return first.lower() == second.lower() and split_quantization(first)[0] == split_quantization(second)[0]


def gguf_models(file_names: Iterable[str]) -> dict[str, str]:
    """Maps the label of each model to its first file.

    The label is the quantization in the name, such as Q4_K_M, or the whole name where that is not unique.
    """
    first_files = {}
    for name in sorted(file_names):
        path = PurePosixPath(name)
        is_hidden = any(part.startswith(".") for part in path.parts)
        if path.suffix.lower() == ".gguf" and not (is_hidden or _NOT_A_MODEL.search(path.stem)):
            part = _PART.fullmatch(name)
            stem = part[1] if part else str(path.with_suffix(""))
            first_files[stem] = f"{stem}-00001-of-{part[3]}{part[4]}" if part else name
    labels = {stem: [stem, *map(str.upper, _QUANTIZATION.findall(stem))][-1] for stem in first_files}
    counts = Counter(labels.values())
    return {label if counts[label] == 1 else stem: first_files[stem] for stem, label in labels.items()}


def holds_only_gguf(file_names: Iterable[str]) -> bool:
    """Beside safetensors or pickled weights, a GGUF file is used only if it is asked for."""
    paths = map(PurePosixPath, file_names)
    suffixes = {path.suffix.lower() for path in paths if not path.name.startswith(TRAINER_FILES)}
    return ".gguf" in suffixes and suffixes.isdisjoint((".safetensors", ".bin"))


def list_files(folder: Path) -> list[str]:
    """Includes the GGUF files of subfolders, in which repositories keep their split sets."""
    try:
        paths = (*folder.glob("*"), *folder.glob("*/*.gguf"))
    except OSError:  # Whoever reads the folder reports it.
        return []
    return [str(path.relative_to(folder)) for path in paths]


def find_model(models: Mapping[str, str], quantization: str | None) -> str | None:
    """`quantization` is a label or a file's name, in any case. A single model needs none."""
    if quantization is None:
        return next(iter(models.values())) if len(models) == 1 else None
    for label, file in models.items():
        stem = part[1] if (part := _PART.fullmatch(file)) else file[: -len(".gguf")]
        if quantization.lower() in (label.lower(), stem.lower(), file.lower()):
            return file
    return None


def choose_model(source: str, file_names: Iterable[str], quantization: str | None) -> str:
    """Returns the first file of the model that `source:quantization` names."""
    models = gguf_models(file_names)
    if file := find_model(models, quantization):
        return file
    if not models:
        raise ModelFolderError(f"{source} holds no GGUF file of a language model.")
    problem = f"has no quantization {quantization!r:.100}" if quantization else "holds several GGUF models"
    example = "Q4_K_M" if "Q4_K_M" in models else next(iter(models))
    raise ModelFolderError(f"{source} {problem}. Name one of {', '.join(models)}, as in {source}:{example}.")


def resolve_links(path: Path) -> Path:
    """A part of a split set keeps its name, by which the others are found, even if it is a link."""
    return path.parent.resolve() / path.name if _PART.fullmatch(path.name) else path.resolve()
