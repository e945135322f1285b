"""Reads how a ready-made checkpoint is quantized, from its JSON files alone."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import msgspec
from msgspec.structs import replace

from loaders.json_file import read_json_object
from loaders.model import unquantized
from loaders.model.architecture import Architecture
from loaders.model.rope import Count
from loaders.model.unquantized import Rule
from loaders.model.weight_format import WHAT_TO_DOWNLOAD, Layout, WeightFormat, WeightKind

# Where AutoGPTQ and AutoAWQ kept their settings before config.json had a place for them.
SIDE_FILES: Mapping[str, str] = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OLD_KEYS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "groupsize": "group_size"}
_INTEGER_KINDS: Mapping[float, WeightKind] = {4: "int4", 8: "int8"}

_GroupSize = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]
_Reading = tuple[WeightFormat | None, list[Rule]]
_T = TypeVar("_T")


class _Awq(msgspec.Struct):
    bits: float = 4
    group_size: _GroupSize = 128
    version: str = "gemm"
    format: str = "gemm"
    backend: str = "autoawq"


class _Gptq(msgspec.Struct):
    bits: float
    group_size: _GroupSize = -1
    sym: bool = False  # unless it is stated, the stored zeros are kept
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str = "gptq"
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: str | None = None
    modules_in_block_to_quantize: list[list[str]] = []
    dynamic: dict[str, dict[str, Any] | bool | None] = {}


class _Fp8(msgspec.Struct):
    weight_block_size: tuple[Count, Count] | None = None
    fmt: str = "e4m3"
    format: str = "e4m3"  # GPTQModel's name for `fmt`
    weight_scale_semantics: str | None = None


class _Scheme(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: _GroupSize | None = None
    block_structure: tuple[Count, Count] | None = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Scheme | None = None
    format: str | None = None


class _CompressedTensors(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    format: str = "dense"
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}


def stated_quantization(content: Mapping[str, Any]) -> dict[str, Any]:
    """Of a config.json, without the entries that are null."""
    inner = content.get("text_config")
    stated = content.get("quantization_config") or content.get("compression_config")
    stated = stated or (isinstance(inner, dict) and inner.get("quantization_config")) or {}
    entries = _convert(stated, dict[str, Any]).items()
    return {_OLD_KEYS.get(key, key): value for key, value in entries if value is not None}


def with_side_file(content: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A config.json, with what only a quantizer's own file says."""
    stated = stated_quantization(content)
    for name, method in SIDE_FILES.items():
        if stated.get("quant_method", method) == method and os.path.lexists(folder / name):
            side = stated_quantization({"quantization_config": read_json_object(folder / name)})
            return content | {"quantization_config": {"quant_method": method} | side | stated}
    return content


def read_weight_format(stated: Mapping[str, Any], architecture: Architecture) -> WeightFormat | None:
    """From what `stated_quantization` gives. Raises ValueError."""
    if not stated:
        return None
    method = str(stated.get("quant_method", "")).lower().replace("_", "-")
    if method not in _READERS:
        if not method and stated.keys() & {"load_in_4bit", "load_in_8bit"}:
            method = "bitsandbytes"
        name = method.upper() if method in ("exl2", "exl3", "gguf") else method
        _refuse(name or "a format with no quant_method, such as MLX's")
    weight_format, rules = _READERS[method](stated)
    for key in ("modules_to_not_convert", "ignored_layers", "ignore"):
        if entries := _convert(stated.get(key, []), list[str]):
            rules.append((unquantized.containing if method == "awq" else unquantized.listed)(entries))
    return weight_format and replace(weight_format, dense=unquantized.dense_roles(architecture, rules))


def _read_awq(stated: Mapping[str, Any]) -> _Reading:
    config = _convert(stated, _Awq)
    for layout in (config.version, config.format, "llm-awq" if config.backend == "llm-awq" else "gemm"):
        if layout.lower() != "gemm":
            _refuse(f"AWQ in the {layout} layout")
    if config.bits != 4:
        _refuse(f"{config.bits:g}-bit AWQ")
    return WeightFormat("int4", max(config.group_size, 0), "awq", has_zeros=True), []


def _read_gptq(stated: Mapping[str, Any]) -> _Reading:
    config = _convert(stated, _Gptq)
    layout = "marlin" if config.is_marlin_format else (config.checkpoint_format or config.format).lower()
    if layout not in ("gptq", "gptq_v2"):
        _refuse(f"GPTQ in the {layout} layout")
    if config.bits not in _INTEGER_KINDS:
        _refuse(f"{config.bits:g}-bit GPTQ")
    if config.pack_dtype.removeprefix("torch.") != "int32":
        _refuse(f"GPTQ packed into {config.pack_dtype}")
    if config.rotation:
        _refuse(f"GPTQ with a {config.rotation} rotation")
    for pattern, changes in config.dynamic.items():
        for key in ("bits", "group_size", "sym", "desc_act"):
            if isinstance(changes, dict) and changes.get(key, own := getattr(config, key)) != own:
                _refuse(f"GPTQ with mixed schemes ({pattern} has its own {key})")

    rules = [unquantized.excluded_by_first_match(config.dynamic)] if config.dynamic else []
    if chosen := [name for names in config.modules_in_block_to_quantize for name in names]:
        rules.append(unquantized.unlisted(chosen))
    weight_format = WeightFormat(
        _INTEGER_KINDS[config.bits],
        max(config.group_size, 0),
        "gptq" if layout == "gptq" else "gptq_v2",
        has_zeros=not config.sym,
        act_order=config.desc_act and not config.static_groups and config.group_size > 0,
    )
    return weight_format, rules


def _read_fp8(stated: Mapping[str, Any]) -> _Reading:
    config = _convert(stated, _Fp8)
    for dtype in (config.fmt, config.format):
        if dtype.lower().removeprefix("float8_") not in ("e4m3", "e4m3fn", "fp8"):
            _refuse(f"FP8 of the {dtype} kind")
    if config.weight_scale_semantics not in (None, "inverse"):
        _refuse(f"FP8 with {config.weight_scale_semantics} scales")
    inverse = config.weight_scale_semantics == "inverse"
    block_rows, block_columns = config.weight_block_size or (1, 0)
    return WeightFormat("fp8", block_columns, "unpacked", block_rows=block_rows, inverse_scales=inverse), []


def _read_compressed_tensors(stated: Mapping[str, Any]) -> _Reading:
    config = _convert(stated, _CompressedTensors)
    if (sparsity := config.sparsity_config.get("format", "dense")) != "dense":
        _refuse(f"compressed-tensors with sparsity ({sparsity})")
    if config.transform_config:
        _refuse("compressed-tensors with transforms (SpinQuant, QuIP)")
    groups = config.config_groups.values()
    formats = {_read_scheme(each.weights, each.format or config.format) for each in groups if each.weights}
    if len(formats) > 1:
        _refuse("compressed-tensors with mixed schemes")
    targets = [target for group in groups if group.weights for target in group.targets]
    return next(iter(formats), None), [] if "Linear" in targets else [unquantized.unlisted(targets)]


def _read_scheme(scheme: _Scheme, stored_as: str) -> WeightFormat | None:
    if stored_as == "dense":  # calibrated, but saved as floats
        return None
    if stored_as not in ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"):
        _refuse(f"compressed-tensors in the {stored_as} format")
    layout: Layout = "pack-quantized" if stored_as == "pack-quantized" else "unpacked"
    kind = _INTEGER_KINDS.get(scheme.num_bits) if scheme.type == "int" else None
    if (scheme.type, scheme.num_bits, scheme.symmetric, layout) == ("float", 8, True, "unpacked"):
        kind = "fp8"
    if kind is None:
        _refuse(f"compressed-tensors with {scheme.num_bits}-bit {scheme.type} weights")
    if scheme.strategy == "block" and scheme.block_structure and scheme.symmetric:
        return WeightFormat(kind, scheme.block_structure[1], layout, block_rows=scheme.block_structure[0])
    if scheme.strategy not in (None, "tensor", "channel", "group"):
        _refuse(f"compressed-tensors with the {scheme.strategy} strategy")
    group_size = max(scheme.group_size or 0, 0) if scheme.strategy in (None, "group") else 0
    act_order = group_size > 0 and scheme.actorder in (True, "group", "dynamic")
    return WeightFormat(kind, group_size, layout, has_zeros=not scheme.symmetric, act_order=act_order)


_READERS: Mapping[str, Callable[[Mapping[str, Any]], _Reading]] = {
    "awq": _read_awq,
    "gptq": _read_gptq,
    "fp8": _read_fp8,
    "fbgemm-fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
}


def _convert(stated: object, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(stated, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"the quantization settings are not valid: {error}") from None


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"the weights are quantized as {what}, which gpuloom does not read. {WHAT_TO_DOWNLOAD}")
