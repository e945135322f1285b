"""Matches the tensors that an architecture calls for with those in a folder."""

import re
from pathlib import Path

from msgspec.structs import replace

from loaders.checkpoint.catalog import Catalog, checked
from loaders.checkpoint.files import weight_file_sets
from loaders.checkpoint.foreign import refuse_foreign_folder, refuse_foreign_tensors
from loaders.checkpoint.quantized import find_quantized, values_name
from loaders.errors import ModelFolderError
from loaders.model.architecture import Architecture
from loaders.model.place import FLOAT_TYPES, Checkpoint, Place, StoredTensor
from loaders.model.spellings import spellings
from loaders.model.tensors import EMBEDDING, HEAD, TensorSpec, bias_of, model_tensors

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


def find_checkpoint(folder: Path, architecture: Architecture) -> Checkpoint:
    """Reads headers only. Tensors outside the served layers, such as an image encoder, are ignored."""
    wanted = model_tensors(architecture)
    catalog = choose_files(folder, architecture)
    checkpoint: Checkpoint = {}
    for name, spec in wanted.items():
        module, _, kind = name.rpartition(".")
        module = _stored_module(catalog, architecture, module)
        checkpoint[name] = _find_tensor(catalog, architecture, module, kind, spec)
        if kind == "weight" and bias_of(name) not in wanted and (bias := catalog.get(f"{module}.bias")):
            _check_unused_bias(bias, spec.shape[0])
    _refuse_unread_tensors(catalog, architecture)
    return checkpoint


def _refuse_unread_tensors(catalog: Catalog, architecture: Architecture) -> None:
    for name, place in catalog.places.items():
        if place.name in catalog.fetched or _HARMLESS.search(place.name):
            continue
        if (layer := _LAYER.match(name)) and int(layer[1]) < architecture.layers:
            raise ModelFolderError(
                f"{place.path} holds {place.name!r:.200}, which a {architecture.model_type} layer does not "
                "use, so gpuloom would compute a different model. Check model_type in config.json, or "
                "remove the tensor if it is a leftover."
            )


def choose_files(folder: Path, architecture: Architecture) -> Catalog:
    """The first set with anything of the model's. Folders keep indexes of files that were never fetched."""
    wanted = model_tensors(architecture)
    passed_over: list[Catalog] = []
    for paths in weight_file_sets(folder):
        catalog = Catalog(folder, paths, architecture)
        if any(each in catalog.places for name in wanted for each in spellings(architecture, name)):
            return catalog
        passed_over.append(catalog)
    if not passed_over:
        refuse_foreign_folder(folder)
        raise ModelFolderError(f"{folder} holds no .safetensors or .bin files. Download the model's weights.")
    # What is wrong with a file that is there says more than that another one is not.
    return max(passed_over, key=lambda each: any("Cannot read" not in str(error) for error in each.damage))


def stored_values(catalog: Catalog, architecture: Architecture, name: str) -> Place | None:
    """The floats or quantized values of the matrix `name`, under any of its spellings."""
    modules = spellings(architecture, name.removesuffix(".weight"))
    return next(
        filter(None, (catalog.places.get(f"{module}.{part}") for module in modules for part in _VALUES[:3])),
        None,
    )


def _stored_module(catalog: Catalog, architecture: Architecture, module: str) -> str:
    names = spellings(architecture, module)
    if architecture.tied_embeddings and f"{module}.weight" == EMBEDDING:  # saved once, under either name
        names += spellings(architecture, HEAD.removesuffix(".weight"))
    return next((name for name in names for part in _VALUES if f"{name}.{part}" in catalog.places), module)


def _find_tensor(
    catalog: Catalog, architecture: Architecture, module: str, kind: str, spec: TensorSpec
) -> StoredTensor:
    weight_format, plain = architecture.weight_format, catalog.get(f"{module}.{kind}")
    is_floats = plain is not None and plain.element_type in FLOAT_TYPES
    if weight_format and weight_format.stored_as != "floats" and len(spec.shape) == 2:
        stays_packed = spec.role is not None and (spec.layer, spec.role) not in weight_format.dense
        if not is_floats and (stays_packed or values_name(module, weight_format) in catalog.places):
            tensor = find_quantized(catalog, module, spec.shape, weight_format)
            return tensor if stays_packed else replace(tensor, expanded=True)
        if stays_packed:
            raise ModelFolderError(
                f"{catalog.folder}: {module} is not quantized, but the quantization "
                "settings say that it is. List it under modules_to_not_convert in config.json's "
                "quantization_config, or remove those settings if nothing is quantized."
            )
    elif not is_floats:
        refuse_foreign_tensors(catalog.folder, catalog.places)
        if any(
            f"{module}.{part}" in catalog.places for part in ("scales", "weight_scale", "weight_scale_inv")
        ):
            raise ModelFolderError(
                f"{catalog.folder}: {module} is quantized, but config.json has no quantization_config and "
                "there is no quantize_config.json or quant_config.json. Download the model's JSON files."
            )
    return StoredTensor(spec.shape, checked(catalog.need(f"{module}.{kind}"), FLOAT_TYPES, spec.shape))


def _check_unused_bias(bias: Place, rows: int) -> None:
    """Old GPTQ files have a bias of zeros for every matrix. Any other would change the model's answers."""
    checked(bias, FLOAT_TYPES, (rows,))
    with Path(bias.path).open("rb") as file:
        file.seek(bias.offset_bytes)
        if file.read(bias.extent_bytes).strip(b"\0"):
            raise ModelFolderError(
                f"{bias.path}: {bias.name} is not zero, but the model in config.json has no such bias. "
                "Check its model_type and attention_bias."
            )
