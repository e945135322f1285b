"""Lists a model's tensors by their names in an unquantized checkpoint."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from loaders.models.spec import ModelSpec
from loaders.models.weight_format import Formats, WeightFormat
from loaders.models.weights import ANY_EXPERT, Linear, Vector, Weights


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    layer: int | None
    role: str  # the key of the weight that it is a part of
    linear: Linear | None = None  # that weight, if this is one of its matrices
    weight_format: WeightFormat | None = None


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."


def module_name(prefix: str, module: str, expert: int = 0) -> str:
    return prefix + module.replace(ANY_EXPERT, str(expert))


def model_tensors(spec: ModelSpec) -> dict[str, TensorSpec]:
    shard = spec.full_shard
    tensors = dict(_tensors(spec.outer_weights(shard), spec.formats, "", None))
    for index, layer in enumerate(spec.layers):
        weights = layer.weights(spec.hidden_size, shard)
        tensors.update(_tensors(weights, layer.formats, layer_prefix(index), index))
    return tensors


def _tensors(
    weights: Weights, formats: Formats, prefix: str, layer: int | None
) -> Iterator[tuple[str, TensorSpec]]:
    by_module = dict(formats)
    for role, weight in weights.items():
        if isinstance(weight, Vector):
            yield from ((prefix + part.name, TensorSpec(part.shape, layer, role)) for part in weight.slices)
            continue
        for part in weight.parts:
            shape = part.stored_rows, weight.stored_columns
            matrix = TensorSpec(shape, layer, role, weight, by_module.get(part.module))
            for expert in range(weight.num_matrices):
                module = module_name(prefix, part.module, expert)
                yield f"{module}.weight", matrix
                if weight.bias:
                    yield f"{module}.bias", TensorSpec(shape[:1], layer, role)


def with_stored_dtypes(spec: ModelSpec, dtype_of: Callable[[str], str | None]) -> ModelSpec:
    """Sets `has_wider_matrices`. `dtype_of` takes a module, and one expert stands for all."""
    shard = spec.full_shard
    statements = [(spec.outer_weights(shard), spec.formats, "")] + [
        (layer.weights(spec.hidden_size, shard), layer.formats, layer_prefix(index))
        for index, layer in enumerate(spec.layers)
    ]
    dtypes = {
        dtype_of(module_name(prefix, part.module))
        for weights, formats, prefix in statements
        for weight in weights.values()
        if isinstance(weight, Linear) and weight.is_held_as_stored(formats) and not weight.fp8_rows
        for part in weight.parts
    }
    are_16_bits = dtypes <= {"BF16", None} or dtypes <= {"F16", None}
    return replace(spec, has_wider_matrices=spec.checkpoint_dtype != "float32" and not are_16_bits)


def name_variants(spec: ModelSpec, name: str) -> list[str]:
    """Returns `name`, followed by the other names that checkpoints use for the same tensor or module."""
    names = [name]
    for pattern, replacement in spec.family.renames:
        if (renamed := re.sub(pattern, replacement, names[-1])) != names[-1]:
            names.append(renamed)
    if spec.family.multimodal_type:
        names += [f"language_model.{name}", name.replace("model.", "model.language_model.", 1)]
    return names
