"""Quantizes float weights while loading, by rounding to nearest. It needs no calibration data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from backends.quantization.checkpoint import CheckpointReader, QuantizedWeight
from backends.quantization.packed import MIDPOINTS, ZERO_MASK
from loaders.models.ffn import MLP, Activation, MoE, ParallelMoE
from loaders.models.mixers import MLA, Attention, GatedDeltaNet, Mixer
from loaders.models.shard import Span
from loaders.models.spec import ModelSpec
from loaders.models.tensors import layer_prefix, module_name
from loaders.models.weights import Linear, Part
from loaders.planner.matrix_memory import Packing

_MAX_CODE = {"fp8": 448, "int8": 127, "int4": 7}
_MIN_SCALE = 1e-30
_STRENGTH = 0.7  # 1 would make all columns equal, at too high a cost to other matrices with the same input
_MIN_COLUMN_RMS = 0.1
_SAMPLE_ROWS = 1024
_SAMPLE_ELEMENTS = 2**23


@dataclass(frozen=True)
class Quantizer:
    """Quantizes a shard's columns of a tensor, to the codes that the unsplit matrix would get."""

    reader: CheckpointReader
    columns: Span
    packing: Packing

    def quantize_rows(self, names: Sequence[str], rows: Span) -> QuantizedWeight:
        """Joins the tensors' rows. Groups are read whole, even where they extend beyond the shard."""
        packing, stored_columns = self.packing, self.reader.checkpoint[names[0]].shape[1]
        size = packing.group_size or stored_columns
        read = Span(packing.groups.start * size, min(packing.groups.stop * size, stored_columns))
        values = torch.cat([self.reader.read_slice(name, rows, read) for name in names]).float()
        whole, pieces = read.size // size * size, []
        for start, stop in ((0, whole), (whole, read.size)):  # the last group may be short
            if stop > start:
                groups = values[:, start:stop].view(len(values), -1, min(size, stop - start))
                pieces.append(self._quantize(groups))
        codes, scales, zeros = (torch.cat(tensors, dim=1) for tensors in zip(*pieces, strict=True))
        offset, count = self.columns.start - read.start, self.columns.size
        g_idx = torch.arange(offset, offset + count, dtype=torch.int32, device=codes.device) // size
        codes = codes.narrow(1, offset, count)
        return QuantizedWeight(codes, scales, zeros.short() if packing.has_zeros else None, g_idx)

    def _quantize(self, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        kind = self.packing.kind
        if self.packing.has_zeros:
            # Min-max, with a code for exactly 0. Clipping or a fitted offset would lower the squared error,
            # but raise the perplexity.
            low, high = groups.amin(-1, True).clamp_(max=0), groups.amax(-1, True).clamp_(min=0)
            scales = _truncate_scales((high - low) / (2 * MIDPOINTS[kind] - 1))
            zeros = (-low / scales).round_().clamp_(0, 2 * MIDPOINTS[kind] - 1)
        else:
            scales = _truncate_scales(groups.abs().amax(-1, keepdim=True) / _MAX_CODE[kind])
            zeros = torch.full_like(scales, MIDPOINTS.get(kind, 0))
        if kind == "fp8":
            codes = (groups / scales).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        else:
            codes = torch.addcdiv(zeros, groups, scales).round_().clamp_(0, 2 * MIDPOINTS[kind] - 1).byte()
        return codes.flatten(1), scales.flatten(1), zeros.flatten(1)


def _truncate_scales(scales: Tensor) -> Tensor:
    """Clears the bits that hold a zero point, so that a model of any dtype gets the same scales."""
    return (scales.clamp(min=_MIN_SCALE).view(torch.int32) & ~ZERO_MASK).view(torch.float32)


@dataclass(frozen=True)
class EqualizedLayer(CheckpointReader):
    """Reads a layer's tensors rescaled for 4-bit rounding, like AWQ but without calibration data.

    Training makes a column of weights small where its input is large. Rounding then loses that column, and
    the input amplifies the error. So small columns are scaled up, and whatever produces their input is scaled
    down to match. The layer computes the same function, and every shard derives the same factors.
    """

    column_factors: dict[str, Tensor] = field(default_factory=dict)
    row_factors: dict[str, Tensor] = field(default_factory=dict)
    norm_divisors: dict[str, Tensor] = field(default_factory=dict)  # by the norm's role

    def read_slice(self, name: str, rows: Span, columns: Span) -> Tensor:
        weight = super().read_slice(name, rows, columns)
        return self.scale_rows(name, self.scale_columns(name, weight, columns), rows)

    def scale_columns(self, name: str, weight: Tensor, columns: Span) -> Tensor:
        factors = self.column_factors.get(name)
        return weight if factors is None else weight * factors[columns.start : columns.stop]

    def scale_rows(self, name: str, weight: Tensor, rows: Span) -> Tensor:
        factors = self.row_factors.get(name)
        return weight if factors is None else weight * factors[rows.start : rows.stop, None]


def equalize_layer(reader: CheckpointReader, spec: ModelSpec, layer: int) -> EqualizedLayer:
    """The factors come from v_proj and up_proj, whose errors matter most among matrices with one input."""
    equalized, layer_spec = EqualizedLayer(reader.checkpoint, reader.device), spec.layers[layer]
    weights, ffn = layer_spec.weights(spec.hidden_size, spec.full_shard), layer_spec.ffn
    linears = {role: weight for role, weight in weights.items() if isinstance(weight, Linear)}

    def name_of(part: Part, expert: int = 0) -> str:
        return f"{module_name(layer_prefix(layer), part.module, expert)}.weight"

    def fold_into_norm(norm: str, reference: Part, parts: tuple[Part, ...]) -> None:
        """`parts` must be all that read the norm's output."""
        if layer_spec.lanes:  # Their gates read it too.
            return
        equalized.norm_divisors[norm] = factors = _column_factors(reader, name_of(reference), reference.rows)
        equalized.column_factors.update((name_of(part), factors) for part in parts)

    def fold_into_up_proj(gate_up: Linear, down: Linear, activation: Activation) -> None:
        (*_, up_part), (down_part,) = gate_up.parts, down.parts
        power = -0.5 if activation == "relu2" else -1
        for expert in range(down.num_matrices):
            factors = _column_factors(reader, name_of(down_part, expert), down_part.rows)
            equalized.column_factors[name_of(down_part, expert)] = factors
            # Some checkpoints store gate_proj's rows before up_proj's, in one tensor.
            gate_rows = factors.new_ones(up_part.rows[0].start)
            equalized.row_factors[name_of(up_part, expert)] = torch.cat([gate_rows, factors**power])

    is_parallel = layer_spec.norm_layout == "parallel"
    if (mixer := layer_spec.mixer) and (not is_parallel or isinstance(ffn, MLP)):
        parts = linears["qkv_proj" if isinstance(mixer, Attention) else "in_proj"].parts
        ffn_parts = linears["gate_up_proj"].parts if is_parallel else ()
        fold_into_norm("pre_mixer_norm", _values_part(mixer, parts), parts + ffn_parts)
    # Experts share their input, but each has different small columns. Gemma 4's have a norm of their own.
    if not is_parallel and isinstance(ffn, MLP | ParallelMoE):
        fold_into_norm("pre_ffn_norm", linears["gate_up_proj"].parts[-1], linears["gate_up_proj"].parts)

    # A factor passes through the activation only where that is linear or quadratic in up_proj's weights.
    mlp = ffn.shared if isinstance(ffn, MoE) else ffn
    if mlp and mlp.activation != "clamped_swiglu":
        fold_into_up_proj(linears["gate_up_proj"], linears["down_proj"], mlp.activation)
    if isinstance(ffn, MoE) and not ffn.bias and ffn.activation != "clamped_swiglu":
        fold_into_up_proj(linears["experts_gate_up"], linears["experts_down"], ffn.activation)
    return equalized


def _values_part(mixer: Mixer, parts: tuple[Part, ...]) -> Part:
    """Returns the rows that give the values, or the queries in a layer that computes no values."""
    if isinstance(mixer, Attention):
        return parts[2] if mixer.kv_source_layer is None else parts[0]
    if isinstance(mixer, MLA):
        return parts[0]
    if isinstance(mixer, GatedDeltaNet) and mixer.fused_on_disk:
        return parts[2]
    return parts[0]._replace(rows=parts[0].rows[2:])


def _column_factors(reader: CheckpointReader, name: str, spans: tuple[Span, ...]) -> Tensor:
    columns, samples = reader.checkpoint[name].shape[1], []
    missing = min(_SAMPLE_ROWS, max(1, _SAMPLE_ELEMENTS // columns))
    for rows in spans:
        if count := min(rows.size, missing):
            samples.append(reader.read_slice(name, Span(rows.start, rows.start + count), Span(0, columns)))
            missing -= count
    squares = torch.cat(samples).float().square()
    column_rms = (squares / (squares.mean(1, keepdim=True) + 1e-30)).mean(0).sqrt()
    return column_rms.clamp(_MIN_COLUMN_RMS, 1) ** -_STRENGTH
