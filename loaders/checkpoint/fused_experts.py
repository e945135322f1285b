"""Presents the tensors that stack all experts of a layer as separate tensors for each expert."""

import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from loaders.models.spec import ModelSpec
from loaders.models.tensor_info import DTYPES, FLOAT_DTYPES, TensorInfo

_STACKED = re.compile(r"(?P<experts>.*\.experts)\.(?P<projection>gate_up|up|down)_proj(?P<suffix>[._]\w+|)")
# A suffix that is not listed here follows `weight`, as in `_scale_inv` and `_packed`.
_PARTS = {"_bias": "bias", "_blocks": "weight", "_scales": "weight_scale"}


def split_experts(tensors: Mapping[str, TensorInfo], spec: ModelSpec) -> Iterator[tuple[str, TensorInfo]]:
    """Replaces each stack, such as `experts.gate_up_proj`, and its scales and biases, by views.

    transformers 5 stores an expert's matrix as [outputs, inputs], with the gate's rows before the up rows.
    gpt-oss alternates those rows, and its float matrices are [inputs, outputs].
    """
    interleaved = spec.family.interleaved_experts
    for name, tensor in tensors.items():
        match = _STACKED.fullmatch(name)
        if not (match and spec.moe and tensor.shape and tensor.dtype in DTYPES):
            yield name, tensor
            continue
        suffix = match["suffix"]
        is_named = suffix.startswith((".", "_weight"))
        part = suffix[1:] if is_named else _PARTS.get(suffix, f"weight{suffix}")
        for expert in range(min(tensor.shape[0], spec.moe.num_experts)):
            view, module = tensor.select(expert), f"{match['experts']}.{expert}"
            if suffix == "_blocks" and len(view.shape) == 3 and view.strides[1:] == (view.shape[2], 1):
                rows, groups, group_bytes = view.shape  # MXFP4 has a dimension for the bytes of a group.
                view = replace(view, shape=(rows, groups * group_bytes), strides=(view.strides[0], 1))
            elif (
                not suffix and view.dtype in FLOAT_DTYPES and _is_transposed(view, match["projection"], spec)
            ):
                view = view.transposed()
            if match["projection"] != "gate_up":
                yield f"{module}.{match['projection']}_proj.{part}", view
            else:
                gate, up = _halves(view, interleaved)
                yield f"{module}.gate_proj.{part}", gate
                yield f"{module}.up_proj.{part}", up


def _is_transposed(view: TensorInfo, projection: str, spec: ModelSpec) -> bool:
    """Qwen3-VL was published with [inputs, outputs] too. As in transformers, only the shape tells."""
    hidden_axis = 0 if projection == "down" else -1
    has_wrong_shape = len(view.shape) == 2 and view.shape[hidden_axis] != spec.hidden_size
    return spec.family.interleaved_experts or (has_wrong_shape and spec.hidden_size in view.shape)


def _halves(view: TensorInfo, interleaved: bool) -> tuple[TensorInfo, TensorInfo]:
    rows = view.shape[0] if view.shape else 1
    if rows == 1:  # A single scale serves both halves.
        return view, view
    if interleaved:
        return view.every_other(0), view.every_other(1)
    return view.sliced(0, 0, rows // 2), view.sliced(0, rows // 2, rows)
