"""Indexes the tensors of a set of weight files under the names of transformers' causal LM classes."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from loaders.checkpoint.weight_files import list_tensors, refuse_unsupported_tensors
from loaders.errors import ModelFolderError
from loaders.models.spec import ModelSpec
from loaders.models.tensor_info import DTYPES, TensorInfo

# Every decoder layer has this matrix, while LoRA files and image encoders do not.
_DECODER_LAYER = re.compile(r"(.*\.|)layers\.[0-9]+\.self_attn\.o_proj\.(?:weight|qweight|weight_packed)")


class TensorIndex:
    """A damaged file, or a name that two files hold, is an error only if the model needs that tensor."""

    def __init__(self, folder: Path, paths: Sequence[Path], spec: ModelSpec) -> None:
        self.folder = folder
        self.tensors: dict[str, TensorInfo] = {}
        self.errors: list[ModelFolderError] = []
        self.fetched: set[str] = set()  # the stored names of the tensors that were asked for
        self._duplicates: dict[str, Path] = {}
        for path in paths:
            try:
                in_file = list_tensors(path)
            except ModelFolderError as error:
                self.errors.append(error)
                continue
            for tensor in [tensor for tensor in in_file.values() if len(tensor.shape) == 3]:
                in_file.update(_split_experts(tensor, spec))
            self._duplicates |= dict.fromkeys(in_file.keys() & self.tensors.keys(), path)
            self.tensors = in_file | self.tensors
        # The path to the decoder depends on the class that saved it. A bare decoder has none.
        prefixes = {match[1] for name in self.tensors if (match := _DECODER_LAYER.fullmatch(name))}
        self.prefix = prefixes.pop() if len(prefixes) == 1 else "model."
        if self.prefix != "model.":
            self.tensors = {self._standard_name(name): tensor for name, tensor in self.tensors.items()}
            self._duplicates = {self._standard_name(name): path for name, path in self._duplicates.items()}

    def _standard_name(self, name: str) -> str:
        parent, head, rest = name.partition("lm_head.")
        if head and self.prefix.startswith(parent):
            return head + rest
        return f"model.{name.removeprefix(self.prefix)}" if name.startswith(self.prefix) else name

    def get(self, name: str) -> TensorInfo | None:
        if duplicate := self._duplicates.get(name):
            path = self.tensors[name].path
            raise ModelFolderError(f"{path} and {duplicate.name} both hold {name}. Move the stale one away.")
        if tensor := self.tensors.get(name):
            self.fetched.add(tensor.name)
        return tensor

    def require(self, name: str) -> TensorInfo:
        if tensor := self.get(name):
            return tensor
        refuse_unsupported_tensors(self.folder, self.tensors)
        if self.errors:
            raise self.errors[0]
        raise ModelFolderError(
            f"No weight file in {self.folder} holds {name}. A shard is missing: download the model again."
        )


def check_tensor(tensor: TensorInfo, dtypes: Sequence[str], shape: tuple[int, ...]) -> TensorInfo:
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise ModelFolderError(
            f"{tensor.path}: {tensor.name} is {tensor.dtype} {list(tensor.shape)}, but config.json calls "
            f"for {' or '.join(dtypes)} {list(shape)}. They belong to different models."
        )
    return tensor


def _split_experts(tensor: TensorInfo, spec: ModelSpec) -> Iterator[tuple[str, TensorInfo]]:
    """Splits transformers 5's stacked gate_up_proj and down_proj into three matrices for each expert."""
    module, _, part = tensor.name.rpartition(".")
    matrix, _, suffix = part.partition("_proj")
    if not (spec.experts and module.endswith(".experts") and tensor.dtype in DTYPES):
        return
    block_rows = spec.weight_format.block_rows if spec.weight_format else 1
    if suffix and spec.intermediate_size % block_rows:
        return  # One block of scales would straddle gate_proj and up_proj.
    rows = tensor.shape[1]
    for expert in range(min(tensor.shape[0], spec.experts.num_experts)):
        stacked, prefix = tensor.select(expert), f"{module}.{expert}"
        if matrix == "down":
            yield f"{prefix}.down_proj.weight{suffix}", stacked
        elif matrix == "gate_up":  # A single scale serves both halves.
            yield f"{prefix}.gate_proj.weight{suffix}", stacked.sliced(0, 0, (rows + 1) // 2)
            yield f"{prefix}.up_proj.weight{suffix}", stacked.sliced(0, rows // 2, rows)
