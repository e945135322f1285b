"""Reads each quantizer's settings as schemes, which give modules their formats, and as exclusions."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple, NoReturn, TypeVar

import msgspec
from msgspec.structs import replace

from loaders.models.module_patterns import Rule, containing, listed, matching, unlisted, wildcards
from loaders.models.rope import Count
from loaders.models.spec import LM_HEAD, MTP_PROJECTIONS
from loaders.models.weight_format import DOWNLOAD_ADVICE, EXL3_BLOCK, Layout, WeightFormat, WeightKind

_OLD_KEYS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "groupsize": "group_size"}
_INTEGER_KINDS: Mapping[float, WeightKind] = {4: "int4", 8: "int8"}
_HEADS = LM_HEAD, *MTP_PROJECTIONS
_MXFP4 = WeightFormat("mxfp4", 32, "nibbles")
_NVFP4 = WeightFormat("nvfp4", 16, "nibbles")
_FP8 = WeightFormat("fp8", 0, "unpacked")  # with a scale for the tensor or for each row
_MODELOPT_FORMATS = {
    "NONE": None,
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8,
    "FP8_PB_WO": replace(_FP8, group_size=128, block_rows=128),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}

_GroupSize = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]
_Settings = Mapping[str, Any]
_T = TypeVar("_T")


class Scheme(NamedTuple):
    rule: Rule
    weight_format: WeightFormat | None


_Result = tuple[list[Scheme], list[Rule]]


def read_schemes(settings: _Settings) -> _Result:
    """Returns the schemes and the exclusions. Raises ValueError for a format that gpuloom does not read."""
    method = str(settings.get("quant_method", "")).lower().replace("_", "-")
    if method.startswith("modelopt") or (not method and "quant_algo" in settings):
        method = "modelopt"
    if method not in _QUANTIZERS:
        if not method and settings.keys() & {"load_in_4bit", "load_in_8bit"}:
            method = "bitsandbytes"
        name = method.upper() if method in ("exl2", "gguf") else method
        _refuse(name or "a format with no quant_method, such as MLX's")
    schemes, exclusions = _QUANTIZERS[method](settings)
    excluded = {"awq": containing, "modelopt": wildcards}.get(method, listed)
    for key in ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"):
        if entries := convert(settings.get(key, []), list[str]):
            exclusions.append(excluded(entries))
    if blocks := convert(settings.get("modules_in_block_to_quantize", []), list[list[str]]):
        exclusions.append(unlisted(name for names in blocks for name in names))
    return schemes, exclusions


def normalize_keys(settings: _Settings) -> dict[str, Any]:
    """Renames old keys, drops null entries, and flattens the `quantization` section that ModelOpt writes."""
    if isinstance(section := settings.get("quantization"), dict):
        settings = {key: value for key, value in settings.items() if key != "quantization"} | section
    return {_OLD_KEYS.get(key, key): value for key, value in settings.items() if value is not None}


def _all_but_the_heads(weight_format: WeightFormat | None) -> list[Scheme]:
    """Quantizers leave the heads alone unless they are told otherwise, and many do not list them."""
    return [Scheme(listed(_HEADS), None), Scheme(matching(""), weight_format)]


def _with_dynamic(read_format: Callable[[_Settings], WeightFormat], settings: _Settings) -> _Result:
    """GPTQModel's `dynamic` overrides settings by pattern. Exclusions (`-:`) win wherever they are listed."""
    schemes, exclusions = [], [] if settings.get("lm_head") is True else [listed(_HEADS)]
    for pattern, changes in convert(settings.get("dynamic", {}), dict[str, Any]).items():
        rule = matching(re.sub("^[+-]:", "", pattern))
        if pattern.startswith("-:"):
            exclusions.append(rule)
        elif isinstance(changes, dict):
            schemes.append(Scheme(rule, read_format(normalize_keys({**settings, **changes}))))
    return [*schemes, Scheme(matching(""), read_format(settings))], exclusions


class _Awq(msgspec.Struct):
    bits: float = 4
    group_size: _GroupSize = 128
    version: str = "gemm"
    format: str = "gemm"
    backend: str = "autoawq"


def _awq_format(settings: _Settings) -> WeightFormat:
    config = convert(settings, _Awq)
    for layout in (config.version, config.format, "llm-awq" if config.backend == "llm-awq" else "gemm"):
        if layout.lower() != "gemm":
            _refuse(f"AWQ in the {layout} layout")
    if config.bits != 4:
        _refuse(f"{config.bits:g}-bit AWQ")
    return WeightFormat("int4", max(config.group_size, 0), "awq", has_zeros=True)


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


def _gptq_format(settings: _Settings) -> WeightFormat:
    config = convert(settings, _Gptq)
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


class _Fp8(msgspec.Struct):
    weight_block_size: tuple[Count, Count] | None = None
    fmt: str = "e4m3"
    format: str = "e4m3"  # GPTQModel's name for `fmt`
    weight_scale_semantics: str | None = None


def _fp8_format(settings: _Settings) -> WeightFormat:
    config = convert(settings, _Fp8)
    for dtype in (config.fmt, config.format):
        if re.search("e5m2|e8m0|fnuz", dtype.lower()):  # The tensors' own dtype is checked as well.
            _refuse(f"FP8 of the {dtype} kind")
    if config.weight_scale_semantics not in (None, "inverse"):
        _refuse(f"FP8 with {config.weight_scale_semantics} scales")
    inverse = config.weight_scale_semantics == "inverse"
    block_rows, block_columns = config.weight_block_size or (1, 0)
    return replace(_FP8, group_size=block_columns, block_rows=block_rows, inverse_scales=inverse)


def _read_mxfp4(settings: _Settings) -> _Result:
    """This is gpt-oss's method, which applies only to experts."""
    return [Scheme(matching(r".*\.experts\."), _MXFP4), Scheme(matching(""), None)], []


class _ModelOpt(msgspec.Struct, frozen=True):
    quant_algo: str | None = None  # It is missing if only the KV cache was calibrated.
    group_size: int | str | None = None


class _MixedPrecision(msgspec.Struct):
    quantized_layers: dict[str, _ModelOpt]


def _read_modelopt(settings: _Settings) -> _Result:
    config = convert(settings, _ModelOpt)
    if str(config.quant_algo).upper() != "MIXED_PRECISION":
        return _all_but_the_heads(_modelopt_format(config)), []
    modules = defaultdict(list)
    for module, entry in convert(settings, _MixedPrecision).quantized_layers.items():
        modules[entry].append(module)
    schemes = [Scheme(wildcards(names), _modelopt_format(entry)) for entry, names in modules.items()]
    return [*schemes, Scheme(matching(""), None)], []


def _modelopt_format(config: _ModelOpt) -> WeightFormat | None:
    if (algorithm := str(config.quant_algo).upper()) not in _MODELOPT_FORMATS:
        _refuse(f"ModelOpt's {algorithm:.40}")
    if "NVFP4" in algorithm and str(config.group_size or 16) != "16":
        _refuse(f"NVFP4 in groups of {config.group_size}")
    return _MODELOPT_FORMATS[algorithm]


class _AutoRound(msgspec.Struct, frozen=True):
    """The settings of the model, or an entry of `extra_config`, which inherits those that it leaves out."""

    bits: float | None = None
    group_size: _GroupSize | None = None
    sym: bool | None = None
    data_type: str | None = None


def _read_auto_round(settings: _Settings) -> _Result:
    packing = convert(settings.get("packing_format", "auto_round:auto_gptq"), str)
    defaults = convert(settings, _AutoRound)
    read_format = partial(_auto_round_format, packing, defaults)
    modules, patterns = defaultdict(list), []
    for key, entry in convert(settings.get("extra_config", {}), dict[str, _AutoRound]).items():
        if re.fullmatch(r"[\w.]*", key):
            modules[entry].append(key)
        else:  # A pattern may match anywhere in the name.
            patterns.append(Scheme(matching(f".*?(?:{key})"), read_format(entry)))
    named = [Scheme(listed(names), read_format(entry)) for entry, names in modules.items()]
    return [*named, *patterns, *_all_but_the_heads(read_format(defaults))], []


def _auto_round_format(packing: str, defaults: _AutoRound, entry: _AutoRound) -> WeightFormat | None:
    given = {key: value for key, value in msgspec.structs.asdict(entry).items() if value is not None}
    config = replace(defaults, **given)
    bits, group_size, data_type = config.bits or 4, max(config.group_size or 0, 0), config.data_type or "int"
    if bits >= 16:
        return None
    if not data_type.startswith("int") or bits not in ((4,) if "awq" in packing else _INTEGER_KINDS):
        _refuse(f"AutoRound with {bits:g}-bit {data_type:.40} weights")
    if "awq" in packing:
        return WeightFormat("int4", group_size, "awq", has_zeros=True)
    # Only AutoGPTQ's packing stores the zero points minus 1. AutoRound's own and GPTQModel's do not.
    layout: Layout = "gptq" if "gptq" in packing and "gptqmodel" not in packing else "gptq_v2"
    return WeightFormat(_INTEGER_KINDS[bits], group_size, layout, has_zeros=not config.sym)


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: _GroupSize | None = None
    block_structure: tuple[Count, Count] | None = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Weights | None = None
    input_activations: dict[str, Any] | None = None
    format: str | None = None


class _CompressedTensors(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    format: str = "dense"
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}


def _read_compressed_tensors(settings: _Settings) -> _Result:
    config = convert(settings, _CompressedTensors)
    if (sparsity := config.sparsity_config.get("format", "dense")) != "dense":
        _refuse(f"compressed-tensors with sparsity ({sparsity})")
    if config.transform_config:
        _refuse("compressed-tensors with transforms (SpinQuant, QuIP)")
    # A target is a module's name, a pattern or a class, which is also their order of precedence.
    named, patterns, linear, targets = [], [], set(), []
    for group in config.config_groups.values():
        if not group.weights:
            continue
        weight_format = _group_format(group, group.weights, group.format or config.format)
        own = ["embed_tokens" if name == "Embedding" else name for name in group.targets if name != "Linear"]
        named.append(Scheme(listed(name for name in own if not name.startswith("re:")), weight_format))
        patterns.append(Scheme(listed(name for name in own if name.startswith("re:")), weight_format))
        targets += own
        if "Linear" in group.targets:
            linear.add(weight_format)
    if len(linear) > 1:
        _refuse("compressed-tensors with two schemes for all Linear modules")
    if linear:
        return [*named, *patterns, Scheme(matching(""), linear.pop())], []
    return [*named, *patterns], [unlisted(targets)]


def _group_format(group: _Group, weights: _Weights, stored_as: str) -> WeightFormat | None:
    if stored_as == "dense":  # calibrated, but saved as floats
        return None
    number = weights.type, weights.num_bits, weights.symmetric
    act_order = weights.actorder in (True, "group", "dynamic")
    if number == ("float", 4, True) and weights.group_size in (16, 32) and not act_order:
        return _MXFP4 if weights.group_size == 32 else replace(_NVFP4, inverse_scales=True)
    if stored_as == "mixed-precision":  # Early releases left each group's format to be inferred.
        is_packed = weights.type == "int" and not group.input_activations
        stored_as = "pack-quantized" if is_packed else "naive-quantized"
    if stored_as not in ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"):
        _refuse(f"compressed-tensors in the {stored_as} format")
    layout: Layout = "pack-quantized" if stored_as == "pack-quantized" else "unpacked"
    kind = _INTEGER_KINDS.get(weights.num_bits) if weights.type == "int" else None
    if number == ("float", 8, True) and layout == "unpacked":
        kind = "fp8"
    if kind is None:
        _refuse(f"compressed-tensors with {weights.num_bits}-bit {weights.type} weights")
    if weights.strategy == "block" and weights.block_structure and weights.symmetric:
        return WeightFormat(kind, weights.block_structure[1], layout, block_rows=weights.block_structure[0])
    if weights.strategy not in (None, "tensor", "channel", "group"):
        _refuse(f"compressed-tensors with the {weights.strategy} strategy")
    size = max(weights.group_size or 0, 0) if weights.strategy in (None, "group") else 0
    return WeightFormat(kind, size, layout, has_zeros=not weights.symmetric, act_order=act_order and size > 0)


class _Exl3(msgspec.Struct):
    bits: Annotated[float, msgspec.Meta(gt=0, le=16)] = 4  # the mean over the layers' matrices
    head_bits: Annotated[float, msgspec.Meta(gt=0, le=16)] = 6


def _read_exl3(settings: _Settings) -> _Result:
    """These formats serve a plan until the tensors give the real ones, so they round the bits up."""
    config = convert(settings, _Exl3)

    def of_bits(bits: float) -> WeightFormat:
        return WeightFormat("exl3", EXL3_BLOCK, "exl3", trellis_bits=min(8, math.ceil(bits)))

    head = Scheme(listed([LM_HEAD]), of_bits(config.head_bits) if config.head_bits <= 8 else None)
    return [head, Scheme(matching(""), of_bits(config.bits))], [
        listed(["in_proj_a", "in_proj_b", "in_proj_ba"])
    ]


_QUANTIZERS: Mapping[str, Callable[[_Settings], _Result]] = {
    "auto-round": _read_auto_round,
    "awq": partial(_with_dynamic, _awq_format),
    "compressed-tensors": _read_compressed_tensors,
    "exl3": _read_exl3,
    "fbgemm-fp8": partial(_with_dynamic, _fp8_format),
    "fp8": partial(_with_dynamic, _fp8_format),
    "gptq": partial(_with_dynamic, _gptq_format),
    "modelopt": _read_modelopt,
    "mxfp4": _read_mxfp4,
}


def convert(raw: object, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(raw, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"the quantization settings are not valid: {error}") from None


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"the weights are quantized as {what}, which gpuloom does not read. {DOWNLOAD_ADVICE}")
