"""Matches the tensors that an architecture calls for with those in a folder."""

import re
from pathlib import Path

from msgspec.structs import replace

from loaders.checkpoint.quantized import find_quantized, values_name
from loaders.checkpoint.tensor_index import TensorIndex, check_tensor
from loaders.checkpoint.unsupported import refuse_foreign_folder, refuse_foreign_tensors
from loaders.checkpoint.weight_files import weight_file_sets
from loaders.errors import ModelFolderError
from loaders.models.spec import ModelSpec
from loaders.models.tensor_info import FLOAT_DTYPES, Checkpoint, StoredTensor, TensorInfo
from loaders.models.tensors import EMBEDDING, LM_HEAD, TensorSpec, bias_of, model_tensors, name_variants

_VALUES = ("qweight", "weight_packed", "weight", "bias")
_LAYER = re.compile(r"(?:language_model\.)?model\.(?:language_model\.)?layers\.([0-9]{1,9})\.")
# Tensors that a layer may hold and that do not change what it computes.
_HARMLESS = re.compile(
    r"""\.rotary_emb\.  # RoPE tables, which follow from config.json
    # Calibration for quantized activations and KV caches. Ours are floats, or have their own scales.
    | [._](input|output|act|activation|q|k|v|kv|prob)_(scale|zero_point|global_scale|scale_ub)$
    # Quantizers also leave these beside weights that they saved as floats, or that need no zero point.
    | \.weight_(shape|scale|scale_inv|zero_point|g_idx)$
    | \.(_amax|_extra_state)$ | _observer\.  # the state of a calibration or training run
    """,
    re.VERBOSE,
)


def find_checkpoint(folder: Path, spec: ModelSpec) -> Checkpoint:
    """Reads headers only. Tensors outside the served layers, such as an image encoder, are ignored."""
    wanted = model_tensors(spec)
    index = choose_files(folder, spec)
    checkpoint: Checkpoint = {}
    for name, tensor_spec in wanted.items():
        module, _, kind = name.rpartition(".")
        module = _stored_module(index, spec, module)
        checkpoint[name] = _find_tensor(index, spec, module, kind, tensor_spec)
        if kind == "weight" and bias_of(name) not in wanted and (bias := index.get(f"{module}.bias")):
            _check_unused_bias(bias, tensor_spec.shape[0])
    _refuse_unread_tensors(index, spec)
    return checkpoint


def _refuse_unread_tensors(index: TensorIndex, spec: ModelSpec) -> None:
    for name, place in index.tensors.items():
        if place.name in index.fetched or _HARMLESS.search(place.name):
            continue
        if (layer := _LAYER.match(name)) and int(layer[1]) < spec.num_layers:
            raise ModelFolderError(
                f"{place.path} holds {place.name!r:.200}, which a {spec.model_type} layer does not "
                "use, so gpuloom would compute a different model. Check model_type in config.json, or "
                "remove the tensor if it is a leftover."
            )


def choose_files(folder: Path, spec: ModelSpec) -> TensorIndex:
    """The first set with anything of the model's. Folders keep indexes of files that were never fetched."""
    wanted = model_tensors(spec)
    passed_over: list[TensorIndex] = []
    for paths in weight_file_sets(folder):
        index = TensorIndex(folder, paths, spec)
        if any(each in index.tensors for name in wanted for each in name_variants(spec, name)):
            return index
        passed_over.append(index)
    if not passed_over:
        refuse_foreign_folder(folder)
        raise ModelFolderError(f"{folder} holds no .safetensors or .bin files. Download the model's weights.")
    # What is wrong with a file that is there says more than that another one is not.
    return max(passed_over, key=lambda each: any("Cannot read" not in str(error) for error in each.damage))


def stored_values(index: TensorIndex, spec: ModelSpec, name: str) -> TensorInfo | None:
    """The floats or quantized values of the matrix `name`, under any of its spellings."""
    modules = name_variants(spec, name.removesuffix(".weight"))
    return next(
        filter(None, (index.tensors.get(f"{module}.{part}") for module in modules for part in _VALUES[:3])),
        None,
    )


def _stored_module(index: TensorIndex, spec: ModelSpec, module: str) -> str:
    names = name_variants(spec, module)
    if spec.tie_word_embeddings and f"{module}.weight" == EMBEDDING:  # saved once, under either name
        names += name_variants(spec, LM_HEAD.removesuffix(".weight"))
    return next((name for name in names for part in _VALUES if f"{name}.{part}" in index.tensors), module)


def _find_tensor(
    index: TensorIndex, spec: ModelSpec, module: str, kind: str, tensor_spec: TensorSpec
) -> StoredTensor:
    weight_format, plain = spec.weight_format, index.get(f"{module}.{kind}")
    is_floats = plain is not None and plain.dtype in FLOAT_DTYPES
    if weight_format and weight_format.stored_as != "floats" and len(tensor_spec.shape) == 2:
        stays_packed = (
            tensor_spec.role is not None and (tensor_spec.layer, tensor_spec.role) not in weight_format.dense
        )
        if not is_floats and (stays_packed or values_name(module, weight_format) in index.tensors):
            tensor = find_quantized(index, module, tensor_spec.shape, weight_format)
            return tensor if stays_packed else replace(tensor, dequantized=True)
        if stays_packed:
            raise ModelFolderError(
                f"{index.folder}: {module} is not quantized, but the quantization "
                "settings say that it is. List it under modules_to_not_convert in config.json's "
                "quantization_config, or remove those settings if nothing is quantized."
            )
    elif not is_floats:
        refuse_foreign_tensors(index.folder, index.tensors)
        if any(
            f"{module}.{part}" in index.tensors for part in ("scales", "weight_scale", "weight_scale_inv")
        ):
            raise ModelFolderError(
                f"{index.folder}: {module} is quantized, but config.json has no quantization_config and "
                "there is no quantize_config.json or quant_config.json. Download the model's JSON files."
            )
    return StoredTensor(
        tensor_spec.shape, check_tensor(index.require(f"{module}.{kind}"), FLOAT_DTYPES, tensor_spec.shape)
    )


def _check_unused_bias(bias: TensorInfo, rows: int) -> None:
    """Old GPTQ files have a bias of zeros for every matrix. Any other would change the model's answers."""
    check_tensor(bias, FLOAT_DTYPES, (rows,))
    with Path(bias.path).open("rb") as file:
        file.seek(bias.offset_bytes)
        if file.read(bias.extent_bytes).strip(b"\0"):
            raise ModelFolderError(
                f"{bias.path}: {bias.name} is not zero, but the model in config.json has no such bias. "
                "Check its model_type and attention_bias."
            )
