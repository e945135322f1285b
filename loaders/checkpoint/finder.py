"""Matches the tensors that a `ModelSpec` needs with those in a folder, and checks their shapes and dtypes."""

import re
from pathlib import Path

from msgspec.structs import replace

from loaders.checkpoint.quantized import find_quantized, values_name
from loaders.checkpoint.tensor_index import TensorIndex, check_tensor
from loaders.checkpoint.weight_files import (
    read_floats,
    refuse_unsupported_folder,
    refuse_unsupported_tensors,
    weight_file_sets,
)
from loaders.errors import ModelFolderError
from loaders.models.spec import ModelSpec
from loaders.models.tensor_info import FLOAT_DTYPES, Checkpoint, StoredTensor, TensorInfo
from loaders.models.tensors import EMBEDDING, LM_HEAD, TensorSpec, bias_of, model_tensors, name_variants

_WEIGHT_NAMES = ("qweight", "weight_packed", "weight")
_SCALE_NAMES = ("scales", "weight_scale", "weight_scale_inv")
_LAYER = re.compile(r"model\.layers\.([0-9]{1,9})\.")
# Tensors that a layer may hold and that do not change what it computes.
_HARMLESS = re.compile(
    r"""\.rotary_emb\.  # RoPE tables, which follow from config.json
    # Calibration for quantized activations and KV caches. gpuloom computes its own scales.
    | [._](input|output|act|activation|q|k|v|kv|prob)_(scale|zero_point|global_scale|scale_ub)$
    # Quantizers also leave these beside weights that they saved as floats, or that need no zero point.
    | \.weight_(shape|scale|scale_inv|zero_point|g_idx)$
    | \.(_amax|_extra_state)$ | _observer\.  # the state of a calibration or training run
    """,
    re.VERBOSE,
)


def find_checkpoint(folder: Path, spec: ModelSpec) -> Checkpoint:
    """Reads only headers and unused biases. Tensors outside the served layers are ignored."""
    needed, index = model_tensors(spec), index_weights(folder, spec)
    checkpoint: Checkpoint = {}
    for name, expected in needed.items():
        module, _, kind = name.rpartition(".")
        module = _stored_module(index, spec, module)
        checkpoint[name] = _find_tensor(index, spec, module, kind, expected)
        bias = index.get(f"{module}.bias") if kind == "weight" and bias_of(name) not in needed else None
        # Old GPTQ files have a bias of zeros for every matrix. Any other value would change the output.
        if bias and read_floats(check_tensor(bias, FLOAT_DTYPES, expected.shape[:1])).any():
            raise ModelFolderError(
                f"{bias.path}: {bias.name} is not zero, but the model in config.json has no such bias. "
                "Check its model_type and attention_bias."
            )
    for name, tensor in index.tensors.items():
        is_unused = tensor.name not in index.fetched and not _HARMLESS.search(tensor.name)
        if is_unused and (layer := _LAYER.match(name)) and int(layer[1]) < spec.num_layers:
            raise ModelFolderError(
                f"{tensor.path} holds {tensor.name!r:.200}, which a {spec.model_type} layer does not use, so "
                "gpuloom would compute a different model. Check model_type, or remove a stale tensor."
            )
    return checkpoint


def index_weights(folder: Path, spec: ModelSpec) -> TensorIndex:
    """Picks the first set of files with a tensor of the model. A shard index may list files never fetched."""
    needed, skipped = model_tensors(spec), []
    for paths in weight_file_sets(folder):
        index = TensorIndex(folder, paths, spec)
        if any(variant in index.tensors for name in needed for variant in name_variants(spec, name)):
            return index
        skipped.append(index)
    if not skipped:
        refuse_unsupported_folder(folder)
        raise ModelFolderError(f"{folder} holds no .safetensors or .bin files. Download the model's weights.")
    # An error about a damaged file is more useful than one about a missing file.
    return max(skipped, key=lambda index: any("Cannot read" not in str(error) for error in index.errors))


def find_weight(index: TensorIndex, spec: ModelSpec, name: str) -> TensorInfo | None:
    """Returns the float or packed values of the matrix `name`, without checking them."""
    modules = name_variants(spec, name.removesuffix(".weight"))
    candidates = (index.tensors.get(f"{module}.{part}") for module in modules for part in _WEIGHT_NAMES)
    return next(filter(None, candidates), None)


def _stored_module(index: TensorIndex, spec: ModelSpec, module: str) -> str:
    names, parts = name_variants(spec, module), (*_WEIGHT_NAMES, "bias")
    if spec.tie_word_embeddings and f"{module}.weight" == EMBEDDING:  # A tied table has either name.
        names += name_variants(spec, LM_HEAD.removesuffix(".weight"))
    return next((name for name in names for part in parts if f"{name}.{part}" in index.tensors), module)


def _find_tensor(
    index: TensorIndex, spec: ModelSpec, module: str, kind: str, expected: TensorSpec
) -> StoredTensor:
    (shape, layer, role), weight_format = expected, spec.weight_format
    plain = index.get(f"{module}.{kind}")
    is_float = plain is not None and plain.dtype in FLOAT_DTYPES
    if weight_format and weight_format.stored_as != "floats" and len(shape) == 2:
        stays_packed = role is not None and (layer, role) not in weight_format.dense
        if not is_float and (stays_packed or values_name(module, weight_format) in index.tensors):
            return replace(find_quantized(index, module, shape, weight_format), dequantized=not stays_packed)
        if stays_packed:
            raise ModelFolderError(
                f"{index.folder}: {module} is not quantized, but config.json's quantization_config says that "
                "it is. List it under modules_to_not_convert, or remove that config if nothing is quantized."
            )
    elif not is_float:
        refuse_unsupported_tensors(index.folder, index.tensors)
        if any(f"{module}.{part}" in index.tensors for part in _SCALE_NAMES):
            raise ModelFolderError(
                f"{index.folder}: {module} is quantized, but config.json has no quantization_config and "
                "there is no quantize_config.json or quant_config.json. Download the model's JSON files."
            )
    return StoredTensor(shape, check_tensor(index.require(f"{module}.{kind}"), FLOAT_DTYPES, shape))
