"""The tensors that a set of weight files holds, by name."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from loaders.checkpoint.files import list_tensors
from loaders.checkpoint.foreign import refuse_foreign_tensors
from loaders.errors import ModelFolderError
from loaders.model.architecture import Architecture
from loaders.model.place import ELEMENT_TYPES, Place

# Every decoder layer has this matrix. LoRA files and image encoders have nothing of that name.
_DECODER_LAYER = re.compile(r"(.*\.|)layers\.[0-9]+\.self_attn\.o_proj\.(?:weight|qweight|weight_packed)")


class Catalog:
    """A damaged file, or a name that two files hold, is an error only once the model needs it."""

    def __init__(self, folder: Path, paths: Sequence[Path], architecture: Architecture) -> None:
        self.folder = folder
        self.places: dict[str, Place] = {}
        self.damage: list[ModelFolderError] = []
        self.fetched: set[str] = set()  # by the names in the files
        self._second_files: dict[str, Path] = {}
        for path in paths:
            try:
                found = list_tensors(path)
            except ModelFolderError as error:
                self.damage.append(error)
                continue
            for place in [place for place in found.values() if len(place.shape) == 3]:
                found.update(_unfused(place, architecture))
            self._second_files |= dict.fromkeys(found.keys() & self.places.keys(), path)
            self.places = found | self.places
        # The path to the decoder depends on the class that saved it. A bare decoder has none.
        prefixes = {match[1] for name in self.places if (match := _DECODER_LAYER.fullmatch(name))}
        self.prefix = prefixes.pop() if len(prefixes) == 1 else "model."
        if self.prefix != "model.":
            self.places = {self._usual_name(name): place for name, place in self.places.items()}
            self._second_files = {self._usual_name(name): path for name, path in self._second_files.items()}

    def _usual_name(self, name: str) -> str:
        parent, head, rest = name.partition("lm_head.")
        if head and self.prefix.startswith(parent):
            return head + rest
        return f"model.{name.removeprefix(self.prefix)}" if name.startswith(self.prefix) else name

    def get(self, name: str) -> Place | None:
        if second := self._second_files.get(name):
            raise ModelFolderError(
                f"{self.places[name].path} and {second.name} both hold {name}. Move the stale one away."
            )
        if place := self.places.get(name):
            self.fetched.add(place.name)
        return place

    def need(self, name: str) -> Place:
        if place := self.get(name):
            return place
        refuse_foreign_tensors(self.folder, self.places)
        if self.damage:
            raise self.damage[0]
        raise ModelFolderError(
            f"No weight file in {self.folder} holds {name}. A shard is missing: download the model again."
        )


def checked(place: Place, element_types: Sequence[str], shape: tuple[int, ...]) -> Place:
    if place.shape != shape or place.element_type not in element_types:
        raise ModelFolderError(
            f"{place.path}: {place.name} is {place.element_type} {list(place.shape)}, but config.json calls "
            f"for {' or '.join(element_types)} {list(shape)}. The weights and config.json belong to "
            "different models."
        )
    return place


def _unfused(place: Place, architecture: Architecture) -> Iterator[tuple[str, Place]]:
    """transformers 5 can save a layer's experts as two tensors, with the gate's rows above the up's."""
    module, _, part = place.name.rpartition(".")
    matrix, _, suffix = part.partition("_proj")
    if not (architecture.experts and module.endswith(".experts") and place.element_type in ELEMENT_TYPES):
        return
    block_rows = architecture.weight_format.block_rows if architecture.weight_format else 1
    if suffix and architecture.mlp_channels % block_rows:
        return  # a block of scales would belong to both gate and up
    rows = place.shape[1]
    for expert in range(min(place.shape[0], architecture.experts.count)):
        stacked, prefix = place.entry(expert), f"{module}.{expert}"
        if matrix == "down":
            yield f"{prefix}.down_proj.weight{suffix}", stacked
        elif matrix == "gate_up":  # a lone scale serves both halves
            yield f"{prefix}.gate_proj.weight{suffix}", stacked.cut(0, 0, (rows + 1) // 2)
            yield f"{prefix}.up_proj.weight{suffix}", stacked.cut(0, rows // 2, rows)
