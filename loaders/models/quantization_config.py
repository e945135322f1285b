"""Reads how a pre-quantized checkpoint is stored, from its JSON files alone."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import msgspec
from msgspec.structs import replace

from loaders.files.model_folder import read_json_object
from loaders.models import module_patterns
from loaders.models.module_patterns import Rule
from loaders.models.rope import Count
from loaders.models.spec import ModelSpec
from loaders.models.tensors import LM_HEAD, TensorSpec, model_tensors, name_variants
from loaders.models.weight_format import DOWNLOAD_ADVICE, Layout, WeightFormat, WeightKind

# Where AutoGPTQ and AutoAWQ kept their settings before config.json had a place for them.
SIDE_FILES: Mapping[str, str] = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OLD_KEYS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "groupsize": "group_size"}
_INTEGER_KINDS: Mapping[float, WeightKind] = {4: "int4", 8: "int8"}

_GroupSize = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]
_Schemes = list[tuple[Rule, WeightFormat | None]]  # the first match applies, or else the last entry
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
    sym: bool = False  # if it is missing, the stored zero points are used
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str = "gptq"
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    rotation: str | None = None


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


def quantization_config_of(content: Mapping[str, Any]) -> dict[str, Any]:
    """Extracts the quantization config from a config.json, without its null entries."""
    inner = content.get("text_config")
    raw = content.get("quantization_config") or content.get("compression_config")
    raw = raw or (isinstance(inner, dict) and inner.get("quantization_config")) or {}
    entries = _convert(raw, dict[str, Any]).items()
    return {_OLD_KEYS.get(key, key): value for key, value in entries if value is not None}


def with_side_file(content: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Adds to a config.json the settings that are only in the quantizer's own file."""
    raw = quantization_config_of(content)
    for name, method in SIDE_FILES.items():
        if raw.get("quant_method", method) == method and os.path.lexists(folder / name):
            side = quantization_config_of({"quantization_config": read_json_object(folder / name)})
            return content | {"quantization_config": {"quant_method": method} | side | raw}
    return content


def read_weight_format(raw: Mapping[str, Any], spec: ModelSpec) -> WeightFormat | None:
    """`raw` comes from `quantization_config_of`. Raises ValueError for an unsupported format."""
    if not raw:
        return None
    method = str(raw.get("quant_method", "")).lower().replace("_", "-")
    if method not in (*_READERS, "compressed-tensors"):
        if not method and raw.keys() & {"load_in_4bit", "load_in_8bit"}:
            method = "bitsandbytes"
        name = method.upper() if method in ("exl2", "exl3", "gguf") else method
        _refuse(name or "a format with no quant_method, such as MLX's")
    schemes, rules = _read_dynamic(raw, method) if method in _READERS else _read_compressed_tensors(raw)
    for key in ("modules_to_not_convert", "ignored_layers", "ignore"):
        if entries := _convert(raw.get(key, []), list[str]):
            rules.append((module_patterns.containing if method == "awq" else module_patterns.listed)(entries))
    if blocks := _convert(raw.get("modules_in_block_to_quantize", []), list[list[str]]):
        rules.append(module_patterns.unlisted(name for names in blocks for name in names))
    return _assign_schemes(schemes, rules, spec) if schemes else None


def _assign_schemes(schemes: _Schemes, exclusions: list[Rule], spec: ModelSpec) -> WeightFormat | None:
    """The matrices that stay quantized must share one format. Each of the others may have its own."""
    dense, default = module_patterns.dense_roles(spec, exclusions), schemes[-1][1]
    packed: dict[WeightFormat | None, str] = {}
    dequantized = []
    if any(scheme != default for _, scheme in schemes):
        for name, tensor in ({LM_HEAD: TensorSpec((0, 0))} | model_tensors(spec)).items():
            names = name_variants(spec, name.removesuffix(".weight"))
            scheme = next((scheme for rule, scheme in schemes if rule(names)), default)
            if tensor.role and (tensor.layer, tensor.role) not in dense:
                packed.setdefault(scheme, names[0])
            elif scheme and len(tensor.shape) == 2:
                dequantized += [(variant, scheme) for variant in names]
    if len(packed) > 1:
        _refuse(f"mixed schemes ({' and '.join(packed.values())} differ)")
    shared = next(iter(packed), default)
    overrides = tuple((module, scheme) for module, scheme in dequantized if scheme != shared)
    return shared and replace(shared, dense=dense, overrides=overrides)


def _read_dynamic(raw: Mapping[str, Any], method: str) -> tuple[_Schemes, list[Rule]]:
    """GPTQModel's `dynamic` overrides settings by pattern. Exclusions (`-:`) win wherever they are listed."""
    schemes: _Schemes = []
    exclusions = []
    for pattern, changes in _convert(raw.get("dynamic", {}), dict[str, Any]).items():
        rule = module_patterns.matching(re.sub("^[+-]:", "", pattern))
        if pattern.startswith("-:"):
            exclusions.append(rule)
        elif isinstance(changes, dict):
            merged = quantization_config_of({"quantization_config": {**raw, **changes}})
            schemes.append((rule, _READERS[method](merged)))
    return [*schemes, (module_patterns.matching(""), _READERS[method](raw))], exclusions


def _read_awq(raw: Mapping[str, Any]) -> WeightFormat:
    config = _convert(raw, _Awq)
    for layout in (config.version, config.format, "llm-awq" if config.backend == "llm-awq" else "gemm"):
        if layout.lower() != "gemm":
            _refuse(f"AWQ in the {layout} layout")
    if config.bits != 4:
        _refuse(f"{config.bits:g}-bit AWQ")
    return WeightFormat("int4", max(config.group_size, 0), "awq", has_zeros=True)


def _read_gptq(raw: Mapping[str, Any]) -> WeightFormat:
    config = _convert(raw, _Gptq)
    layout = "marlin" if config.is_marlin_format else (config.checkpoint_format or config.format).lower()
    if layout not in ("gptq", "gptq_v2"):
        _refuse(f"GPTQ in the {layout} layout")
    if config.bits not in _INTEGER_KINDS:
        _refuse(f"{config.bits:g}-bit GPTQ")
    if config.pack_dtype.removeprefix("torch.") != "int32":
        _refuse(f"GPTQ packed into {config.pack_dtype}")
    if config.rotation:
        _refuse(f"GPTQ with a {config.rotation} rotation")
    return WeightFormat(
        _INTEGER_KINDS[config.bits],
        max(config.group_size, 0),
        "gptq" if layout == "gptq" else "gptq_v2",
        has_zeros=not config.sym,
        act_order=config.desc_act and not config.static_groups and config.group_size > 0,
    )


def _read_fp8(raw: Mapping[str, Any]) -> WeightFormat:
    config = _convert(raw, _Fp8)
    for dtype in (config.fmt, config.format):
        if re.search("e5m2|e8m0|fnuz", dtype.lower()):  # The tensors' own dtype is checked as well.
            _refuse(f"FP8 of the {dtype} kind")
    if config.weight_scale_semantics not in (None, "inverse"):
        _refuse(f"FP8 with {config.weight_scale_semantics} scales")
    inverse = config.weight_scale_semantics == "inverse"
    block_rows, block_columns = config.weight_block_size or (1, 0)
    return WeightFormat("fp8", block_columns, "unpacked", block_rows=block_rows, inverse_scales=inverse)


def _read_compressed_tensors(raw: Mapping[str, Any]) -> tuple[_Schemes, list[Rule]]:
    config = _convert(raw, _CompressedTensors)
    if (sparsity := config.sparsity_config.get("format", "dense")) != "dense":
        _refuse(f"compressed-tensors with sparsity ({sparsity})")
    if config.transform_config:
        _refuse("compressed-tensors with transforms (SpinQuant, QuIP)")
    targets: list[tuple[str, WeightFormat | None]] = []
    for group in config.config_groups.values():
        if group.weights:
            scheme = _read_scheme(group.weights, group.format or config.format)
            targets += [("embed_tokens" if name == "Embedding" else name, scheme) for name in group.targets]
    # A target is a module's name, a pattern or a class. The first two take precedence.
    schemes = [(module_patterns.listed([name]), scheme) for name, scheme in targets if name != "Linear"]
    linear = {scheme for target, scheme in targets if target == "Linear"}
    if len(linear) > 1:
        _refuse("compressed-tensors with mixed schemes")
    if linear:
        return [*schemes, (module_patterns.matching(""), linear.pop())], []
    return schemes, [module_patterns.unlisted(target for target, _ in targets)]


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


_READERS: Mapping[str, Callable[[Mapping[str, Any]], WeightFormat]] = {
    "awq": _read_awq,
    "gptq": _read_gptq,
    "fp8": _read_fp8,
    "fbgemm-fp8": _read_fp8,
}


def _convert(raw: object, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(raw, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"the quantization settings are not valid: {error}") from None


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"the weights are quantized as {what}, which gpuloom does not read. {DOWNLOAD_ADVICE}")
