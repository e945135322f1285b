"""Indexes the tensors of a set of weight files under the names of transformers' causal LM classes."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from loaders.checkpoint.fused_experts import split_experts
from loaders.checkpoint.weight_files import list_tensors, unsupported_tensors_error
from loaders.errors import ModelFolderError
from loaders.models.ffn import ParallelMoE
from loaders.models.spec import EMBEDDING, LM_HEAD, MTP, ModelSpec
from loaders.models.tensor_info import TensorInfo
from loaders.models.tensors import name_variants

VALUES_NAMES = ("qweight", "weight_packed", "weight", "trellis")
SCALES_NAMES = ("scales", "weight_scale", "weight_scale_inv", "svh", "sv")
# The encoders of images and sound, their projectors, and the head for multi-token prediction.
OUTSIDE_THE_DECODER = re.compile(
    r"(?:^|\.)(?:visual|(?:vision|audio)_\w+|embed_(?:vision|audio)|multi_modal_projector|mtp)\."
)
# Every decoder has one of these matrices, while LoRA files do not.
_DECODER_LAYER = re.compile(
    r"(.*\.|)layers\.[0-9]+\.(?:self_attn\.o_proj|linear_attn\.out_proj|mixer\.o_proj)\."
    r"(?:weight|qweight|weight_packed|trellis)"
)


class TensorIndex:
    """A damaged file, or a name that two files hold, is an error only if the model needs that tensor."""

    def __init__(self, folder: Path, paths: Sequence[Path], spec: ModelSpec) -> None:
        self.folder, self.spec = folder, spec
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
            for name, tensor in split_experts(in_file, spec):
                if self.tensors.setdefault(name, tensor) is not tensor:
                    self._duplicates[name] = path
        # The path to the decoder depends on the class that saved it. A bare decoder has none.
        matches = (_DECODER_LAYER.fullmatch(name) for name in self.tensors if ".o" in name)
        prefixes = {match[1] for match in matches if match and not OUTSIDE_THE_DECODER.search(match[1])}
        self.prefix = prefixes.pop() if len(prefixes) == 1 else "model."
        if self.prefix != "model." or isinstance(spec.moe, ParallelMoE):
            self.tensors = {self._standard_name(name): tensor for name, tensor in self.tensors.items()}
            self._duplicates = {self._standard_name(name): path for name, path in self._duplicates.items()}

    def _standard_name(self, name: str) -> str:
        if isinstance(self.spec.moe, ParallelMoE):  # Some quantizers wrap Gemma 4's experts in a module.
            name = name.replace(".moe.experts.", ".experts.")
        parent, head, rest = name.partition("lm_head.")
        if head and self.prefix.startswith(parent):
            return head + rest
        if name.startswith(MTP) or not name.startswith(self.prefix):
            return name
        return f"model.{name.removeprefix(self.prefix)}"

    def stored_module(self, module: str, part: str = "bias") -> str:
        """Returns the name under which the index has a module of `model_tensors`, by its matrix or `part`."""
        names = name_variants(self.spec, module)
        if module == EMBEDDING and self.spec.tie_word_embeddings:  # A tied table has either name.
            names += name_variants(self.spec, LM_HEAD)
        if len(names) == 1:
            return module
        return next((name for name in names if self.peek(name, (*VALUES_NAMES, part))), module)

    def peek(self, module: str, parts: Iterable[str]) -> TensorInfo | None:
        """Returns the first of these parts that the module has. It neither checks it nor marks it as used."""
        for part in parts:
            if tensor := self.tensors.get(f"{module}.{part}"):
                return tensor
        return None

    @cached_property
    def format_error(self) -> ModelFolderError | None:
        """It is set if the tensors' names show a format that gpuloom does not read."""
        return unsupported_tensors_error(self.folder, self.tensors)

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
        raise (
            self.format_error
            or next(iter(self.errors), None)
            or ModelFolderError(
                f"No weight file in {self.folder} holds {name}. A shard is missing: download the model again."
            )
        )


def check_tensor(tensor: TensorInfo, dtypes: Sequence[str], shape: tuple[int, ...]) -> TensorInfo:
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise ModelFolderError(
            f"{tensor.path}: {tensor.name} is {tensor.dtype} {list(tensor.shape)}, but config.json calls "
            f"for {' or '.join(dtypes)} {list(shape)}. They belong to different models."
        )
    return tensor
