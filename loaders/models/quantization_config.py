"""Gives each matrix of a model its format: from a checkpoint's JSON files, or from the `quantization` key."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from loaders.files.model_folder import read_json_object
from loaders.models.module_patterns import Rule
from loaders.models.quantizers import Scheme, convert, normalize_keys, read_schemes
from loaders.models.spec import LayerSpec, ModelSpec
from loaders.models.tensors import layer_prefix, module_name, name_variants
from loaders.models.weight_format import Formats, WeightFormat, WeightKind
from loaders.models.weights import Linear, Part, Weights

# The files in which quantizers kept their settings before config.json had a place for them.
SIDE_FILES: Mapping[str, str] = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}

_NAMED_EXPERT = re.compile(r"experts\\*\.([0-9]{1,4})")
_MAX_NAMED_EXPERTS = 4


class StoredMatrix(NamedTuple):
    """A checkpoint's matrix that may stay packed. In an MoE, it stands for that matrix of all experts."""

    prefix: str
    linear: Linear
    part: Part
    weight_format: WeightFormat | None

    def module(self, expert: int) -> str:
        return module_name(self.prefix, self.part.module, expert)


_Chooser = Callable[[StoredMatrix], WeightFormat | None]


class QuantizationConfig(NamedTuple):
    """A checkpoint's quantization settings. Rules take the `name_variants` of a module."""

    schemes: list[Scheme]  # The first that matches applies, or else the last.
    exclusions: list[Rule]
    named_experts: list[int]  # a few of the experts that the settings single out

    @property
    def is_exl3(self) -> bool:
        return any(scheme.weight_format and scheme.weight_format.kind == "exl3" for scheme in self.schemes)

    def declared_format(self, spec: ModelSpec, matrix: StoredMatrix) -> WeightFormat | None:
        """Experts that differ are held as floats. Matching all of them against every rule would be slow."""
        experts = {0, *(expert for expert in self.named_experts if expert < matrix.linear.num_matrices)}
        formats = {
            None if any(rule(names) for rule in self.exclusions) else self._scheme_format(names)
            for names in (name_variants(spec, matrix.module(expert)) for expert in experts)
        }
        return formats.pop() if len(formats) == 1 else None

    def possible_formats(self, names: list[str]) -> list[WeightFormat]:
        """Returns the formats that a module may have if it is quantized, beginning with the declared one."""
        formats = self._scheme_format(names), *(scheme.weight_format for scheme in self.schemes)
        return [weight_format for weight_format in dict.fromkeys(formats) if weight_format]

    def _scheme_format(self, names: list[str]) -> WeightFormat | None:
        return next((scheme for scheme in self.schemes if scheme.rule(names)), self.schemes[-1]).weight_format


def read_quantization_config(content: Mapping[str, Any]) -> QuantizationConfig | None:
    """`content` is a config.json. Raises ValueError for a format that gpuloom does not read."""
    if not (settings := _settings_of(content)):
        return None
    schemes, exclusions = read_schemes(settings)
    if not any(scheme.weight_format for scheme in schemes):
        return None
    named_experts = sorted(map(int, set(_NAMED_EXPERT.findall(json.dumps(settings)))))
    return QuantizationConfig(schemes, exclusions, named_experts[:_MAX_NAMED_EXPERTS])


def with_side_file(content: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Adds to a config.json the settings that are only in the quantizer's own file."""
    settings = _settings_of(content)
    for name, method in SIDE_FILES.items():
        # ModelOpt's methods have names such as modelopt_fp4.
        if str(settings.get("quant_method", method)).partition("_")[0] == method and os.path.lexists(
            folder / name
        ):
            side = _settings_of({"quantization_config": read_json_object(folder / name)})
            return content | {"quantization_config": {"quant_method": method} | side | settings}
    return content


def _settings_of(content: Mapping[str, Any]) -> dict[str, Any]:
    inner = content.get("text_config")
    raw = content.get("quantization_config") or content.get("compression_config")
    raw = raw or (isinstance(inner, dict) and inner.get("quantization_config")) or {}
    return normalize_keys(convert(raw, dict[str, Any]))


def with_formats(spec: ModelSpec, choose: _Chooser) -> ModelSpec:
    """Sets the format of every matrix that may stay packed."""
    layers = (
        _with_layer_formats(spec, layer, layer_prefix(i), choose) for i, layer in enumerate(spec.layers)
    )
    return _with_outer_formats(replace(spec, layers=tuple(layers)), choose)


def quantized_on_load(spec: ModelSpec, weight_format: WeightFormat) -> ModelSpec:
    """Gives the format to every float matrix that may stay packed, except for the sensitive ones."""

    def choose(matrix: StoredMatrix) -> WeightFormat | None:
        return matrix.weight_format or (None if matrix.part.sensitive else weight_format)

    # The choice does not depend on a layer's index, so it is made once for each kind of layer.
    return _with_outer_formats(
        spec.map_layers(lambda layer: _with_layer_formats(spec, layer, "", choose)), choose
    )


def _with_layer_formats(spec: ModelSpec, layer: LayerSpec, prefix: str, choose: _Chooser) -> LayerSpec:
    weights = layer.weights(spec.hidden_size, spec.full_shard)
    return replace(layer, formats=_choose_formats(weights, layer.formats, prefix, choose))


def _with_outer_formats(spec: ModelSpec, choose: _Chooser) -> ModelSpec:
    return replace(
        spec, formats=_choose_formats(spec.outer_weights(spec.full_shard), spec.formats, "", choose)
    )


def _choose_formats(weights: Weights, current: Formats, prefix: str, choose: _Chooser) -> Formats:
    by_module = dict(current)
    matrices = {
        part.module: StoredMatrix(prefix, linear, part, by_module.get(part.module))
        for linear in weights.values()
        if isinstance(linear, Linear) and linear.stays_packed
        for part in linear.parts
    }
    return tuple(
        (module, chosen)
        for module, matrix in matrices.items()
        if (chosen := choose(matrix)) and (chosen.stored_as == "ggml" or not matrix.linear.is_table)
    )


def weight_kinds(spec: ModelSpec) -> set[WeightKind]:
    """Returns the kinds of the model's packed matrices."""
    all_formats = spec.formats, *(layer.formats for layer in set(spec.layers))
    return {weight_format.kind for formats in all_formats for _, weight_format in formats}
