"""The tensors that a set of weight files holds, by name."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from loaders.checkpoint.unsupported import refuse_foreign_tensors
from loaders.checkpoint.weight_files import list_tensors
from loaders.errors import ModelFolderError
from loaders.models.spec import ModelSpec
from loaders.models.tensor_info import DTYPES, TensorInfo

# Every decoder layer has this matrix. LoRA files and image encoders have nothing of that name.
_DECODER_LAYER = re.compile(r"(.*\.|)layers\.[0-9]+\.self_attn\.o_proj\.(?:weight|qweight|weight_packed)")


class TensorIndex:
    """A damaged file, or a name that two files hold, is an error only once the model needs it."""

    def __init__(self, folder: Path, paths: Sequence[Path], spec: ModelSpec) -> None:
        self.folder = folder
        self.tensors: dict[str, TensorInfo] = {}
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
                found.update(_unfused(place, spec))
            self._second_files |= dict.fromkeys(found.keys() & self.tensors.keys(), path)
            self.tensors = found | self.tensors
        # The path to the decoder depends on the class that saved it. A bare decoder has none.
        prefixes = {match[1] for name in self.tensors if (match := _DECODER_LAYER.fullmatch(name))}
        self.prefix = prefixes.pop() if len(prefixes) == 1 else "model."
        if self.prefix != "model.":
            self.tensors = {self._usual_name(name): place for name, place in self.tensors.items()}
            self._second_files = {self._usual_name(name): path for name, path in self._second_files.items()}

    def _usual_name(self, name: str) -> str:
        parent, head, rest = name.partition("lm_head.")
        if head and self.prefix.startswith(parent):
            return head + rest
        return f"model.{name.removeprefix(self.prefix)}" if name.startswith(self.prefix) else name

    def get(self, name: str) -> TensorInfo | None:
        if second := self._second_files.get(name):
            raise ModelFolderError(
                f"{self.tensors[name].path} and {second.name} both hold {name}. Move the stale one away."
            )
        if place := self.tensors.get(name):
            self.fetched.add(place.name)
        return place

    def require(self, name: str) -> TensorInfo:
        if place := self.get(name):
            return place
        refuse_foreign_tensors(self.folder, self.tensors)
        if self.damage:
            raise self.damage[0]
        raise ModelFolderError(
            f"No weight file in {self.folder} holds {name}. A shard is missing: download the model again."
        )


def check_tensor(place: TensorInfo, element_types: Sequence[str], shape: tuple[int, ...]) -> TensorInfo:
    if place.shape != shape or place.dtype not in element_types:
        raise ModelFolderError(
            f"{place.path}: {place.name} is {place.dtype} {list(place.shape)}, but config.json calls "
            f"for {' or '.join(element_types)} {list(shape)}. The weights and config.json belong to "
            "different models."
        )
    return place


def _unfused(place: TensorInfo, spec: ModelSpec) -> Iterator[tuple[str, TensorInfo]]:
    """transformers 5 can save a layer's experts as two tensors, with the gate's rows above the up's."""
    module, _, part = place.name.rpartition(".")
    matrix, _, suffix = part.partition("_proj")
    if not (spec.experts and module.endswith(".experts") and place.dtype in DTYPES):
        return
    block_rows = spec.weight_format.block_rows if spec.weight_format else 1
    if suffix and spec.intermediate_size % block_rows:
        return  # a block of scales would belong to both gate and up
    rows = place.shape[1]
    for expert in range(min(place.shape[0], spec.experts.num_experts)):
        stacked, prefix = place.select(expert), f"{module}.{expert}"
        if matrix == "down":
            yield f"{prefix}.down_proj.weight{suffix}", stacked
        elif matrix == "gate_up":  # a lone scale serves both halves
            yield f"{prefix}.gate_proj.weight{suffix}", stacked.sliced(0, 0, (rows + 1) // 2)
            yield f"{prefix}.up_proj.weight{suffix}", stacked.sliced(0, rows // 2, rows)
