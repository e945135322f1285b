"""Matches the tensors that a `ModelSpec` needs with those in a folder, and checks their shapes and dtypes."""

import re
from pathlib import Path

from loaders.checkpoint.exl3 import without_padding
from loaders.checkpoint.ngram_table import check_hash_constants, find_table
from loaders.checkpoint.quantized import find_quantized, find_quantized_as_any, read_folder_quantization
from loaders.checkpoint.tensor_index import SCALES_NAMES, VALUES_NAMES, TensorIndex, check_tensor
from loaders.checkpoint.weight_files import (
    native_format_error,
    read_floats,
    refuse_unsupported_folder,
    weight_file_sets,
)
from loaders.errors import ModelFolderError
from loaders.models.mixers import Attention
from loaders.models.quantization_config import SIDE_FILES, QuantizationConfig
from loaders.models.spec import EMBEDDING, LayerSpec, ModelSpec
from loaders.models.tensor_info import FLOAT_DTYPES, Checkpoint, StoredTensor
from loaders.models.tensors import TensorSpec, model_tensors, name_variants

_LAYER = re.compile(r"model\.layers\.([0-9]{1,9})\.")
# Tensors that a layer may hold and that do not change what it computes.
_HARMLESS = re.compile(
    r"""\.rotary_emb\.  # RoPE tables, which follow from config.json
    # Calibration for quantized activations and KV caches. gpuloom computes its own scales.
    | [._](input|output|act|activation|q|k|v|kv|prob)_(scale|zero_point|global_scale|scale_ub)$
    # Quantizers also leave these beside weights that they saved as floats, or that need no zero point.
    | \.weight_(shape|scale|scale_inv|scale_2|global_scale|zero_point|g_idx)$
    | \.(_amax|_extra_state)$ | _observer\.  # the state of a calibration or training run
    """,
    re.VERBOSE,
)
_KEYS_AND_VALUES = re.compile(r"\.self_attn\.[kv]_(proj|norm)\.")


def find_checkpoint(folder: Path, spec: ModelSpec) -> Checkpoint:
    """Reads only headers and unused biases. Tensors outside the served layers are ignored."""
    needed, index, config = model_tensors(spec), index_weights(folder, spec), read_folder_quantization(folder)
    checkpoint: Checkpoint = {}
    for name, expected in needed.items():
        module, _, kind = name.rpartition(".")
        stored = index.stored_module(module, kind)
        if expected.linear and expected.linear.on_host:
            checkpoint[name] = find_table(index, stored, expected.shape, expected.linear.fp8_rows)
        elif expected.linear:
            checkpoint[name] = _find_matrix(index, config, stored, expected)
        else:
            checkpoint[name] = _find_floats(index, config, f"{stored}.{kind}", expected.shape)
        bias = index.get(f"{stored}.bias") if kind == "weight" and f"{module}.bias" not in needed else None
        # Old GPTQ files have a bias of zeros for every matrix. Any other value would change the output.
        if bias and read_floats(check_tensor(bias, FLOAT_DTYPES, expected.shape[:1])).any():
            raise ModelFolderError(
                f"{bias.path}: {bias.name} is not zero, but the model in config.json has no such bias. "
                "Check its model_type and attention_bias."
            )
    check_hash_constants(index)
    for name, tensor in index.tensors.items():
        if tensor.name not in index.fetched and _would_change_a_layer(spec, name):
            raise ModelFolderError(
                f"{tensor.path} holds {tensor.name!r:.200}, which a {spec.model_type} layer does not use, so "
                "gpuloom would compute a different model. Check model_type, or remove a stale tensor."
            )
    return checkpoint


def index_weights(folder: Path, spec: ModelSpec) -> TensorIndex:
    """Picks the first set of files with a tensor of the model. A shard index may list files never fetched."""
    skipped = []
    for paths in weight_file_sets(folder):
        index = TensorIndex(folder, paths, spec)
        if index.peek(EMBEDDING, VALUES_NAMES) or any(
            variant in index.tensors for name in model_tensors(spec) for variant in name_variants(spec, name)
        ):
            return index
        skipped.append(index)
    if not skipped:
        refuse_unsupported_folder(folder)
        raise ModelFolderError(f"{folder} holds no .safetensors or .bin files. Download the model's weights.")
    if any("layers.0.attention.wq.weight" in index.tensors for index in skipped):
        raise native_format_error(folder)
    # An error about a damaged file is more useful than one about a missing file.
    return max(skipped, key=lambda index: any("Cannot read" not in str(error) for error in index.errors))


def is_unread_kv_weight(layer: LayerSpec, name: str) -> bool:
    """Gemma 4 was published with key and value weights even in the layers that read another layer's cache."""
    shares_cache = isinstance(layer.mixer, Attention) and layer.mixer.kv_source_layer is not None
    return shares_cache and _KEYS_AND_VALUES.search(name) is not None


def _would_change_a_layer(spec: ModelSpec, name: str) -> bool:
    if not (layer := _LAYER.match(name)) or int(layer[1]) >= spec.num_layers:
        return False
    return not (_HARMLESS.search(name) or is_unread_kv_weight(spec.layers[int(layer[1])], name))


def _find_floats(
    index: TensorIndex, config: QuantizationConfig | None, name: str, shape: tuple[int, ...]
) -> StoredTensor:
    tensor = index.require(name)
    if config and config.is_exl3:
        tensor = without_padding(tensor, shape)
    return StoredTensor(shape, check_tensor(tensor, FLOAT_DTYPES, shape))


def _find_matrix(
    index: TensorIndex, config: QuantizationConfig | None, module: str, expected: TensorSpec
) -> StoredTensor:
    shape, weight_format, values = expected.shape, expected.weight_format, index.peek(module, VALUES_NAMES)
    plain = index.get(f"{module}.weight")
    is_float = plain is not None and plain.dtype in FLOAT_DTYPES
    if weight_format and weight_format.stored_as != "floats":
        if not is_float:
            return find_quantized(index, module, shape, weight_format)
        raise ModelFolderError(
            f"{index.folder}: {module} is not quantized, but config.json's quantization_config says that "
            "it is. List it under modules_to_not_convert, or remove that config if nothing is quantized."
        )
    if not is_float:
        if index.format_error:
            raise index.format_error
        if config and values:
            formats = config.possible_formats(name_variants(index.spec, module))
            return find_quantized_as_any(index, module, shape, formats)
        if not config and index.peek(module, SCALES_NAMES):
            raise ModelFolderError(
                f"{index.folder}: {module} is quantized, but config.json has no quantization_config and "
                f"there is no {' or '.join(SIDE_FILES)}. Download the model's JSON files."
            )
    return _find_floats(index, config, f"{module}.weight", shape)
