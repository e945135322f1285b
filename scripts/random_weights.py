"""Generates the weights of a random model, and writes them as safetensors shards."""

import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from math import floor, log2, prod
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from loaders.models.mixers import Attention
from loaders.models.spec import MTP, ModelSpec
from loaders.models.tensors import TensorSpec, layer_prefix, model_tensors, name_variants
from loaders.models.weight_format import EXL3_BLOCK, EXL3_TILE

GROUP_SIZE = 128
EXL3_BITS = 4

_LOGIT_DEVIATION = 2.0
# Sharp attention makes the output depend on positions; a damped output keeps deep stacks from
# averaging every position into one vector, which would repeat one token for ever.
_GAINS_BY_MODULE = {"q_proj": 2.0, "q_b_proj": 2.0, "q_norm": 2.0, "qkv_proj": 1.4}
_GAINS_BY_ROLE = dict.fromkeys(("o_proj", "out_proj", "post_mixer_norm", "per_layer_norm"), 0.5)
# The deviation and mean of the vectors that are neither norms nor biases.
_VECTORS = {
    "a_log": (1.0, -2.0),  # With dt_bias, this makes the heads forget over a few to a few hundred tokens.
    "dt_bias": (1.0, -2.0),
    "conv_weight": (0.5, 0.0),
    "ngram_conv_weight": (0.5, 0.0),
    "sinks": (1.0, 2.0),
    "output_scalar": (0.03, 1.0),
    "expert_scales": (0.1, 1.0),
    "output_norm": (0.1, 1.0),
    "skip": (0.1, 1.0),
    "correction_bias": (0.02, 0.0),
}
# These families were published with one tensor for all the experts of a layer.
_STACKS_EXPERTS = (
    "gemma4_text",
    "gpt_oss",
    "mistral4",
    "qwen3_5_moe_text",
    "qwen4_exp_text",
    "qwen4_moe_text",
)
_RENAMES_TENSORS = ("nemotron_h",)  # These were published under the last of their names.
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")

_EACH_CODE = 0x11111111  # the lowest bit of each 4-bit code of a word
_CODE_DEVIATION = 17.5**0.5  # of -7 to 7, with 0 twice as likely as the others
_E2M1_DEVIATION = 8.5625**0.5  # of all 16 codes
_MXFP4_GROUP_SIZE = 32


class RandomModelError(Exception):
    """The shape or the destination cannot be used."""


@dataclass(frozen=True)
class RandomTensor:
    name: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0
    packed_as: str | None = None  # gptq, awq, mxfp4 or exl3
    integers: tuple[int, ...] = ()  # its values, if it is a constant

    def size_bytes(self, dtype: torch.dtype) -> int:
        count = prod(self.shape)
        if not self.packed_as:
            return count * (torch.int64 if self.integers else dtype).itemsize
        if self.packed_as == "exl3":
            rows, columns = (size + -size % EXL3_BLOCK for size in self.shape)
            return rows * columns * EXL3_BITS // 8 + 2 * (rows + columns) + 4
        if self.packed_as == "mxfp4":
            return count // 2 + count // _MXFP4_GROUP_SIZE
        return count // 2 + count // GROUP_SIZE * 5 // 2 + 4 * self.shape[1] * (self.packed_as == "gptq")


def list_tensors(spec: ModelSpec, prefix: str) -> list[RandomTensor]:
    """`prefix` begins the names of the decoder's tensors."""

    def is_after_the_layers(item: tuple[str, TensorSpec]) -> bool:
        return item[1].role.startswith(("norm", "lm_head", MTP))

    in_order_of_use = sorted(model_tensors(spec).items(), key=is_after_the_layers)
    tensors: Iterable[RandomTensor] = (_describe(name, tensor, spec) for name, tensor in in_order_of_use)
    constants = (
        RandomTensor(layer_prefix(index) + name, (len(values),), 0, integers=values)
        for index, layer in enumerate(spec.layers)
        for name, values in (layer.ngram.stored_constants.items() if layer.ngram else ())
    )
    tensors = chain(tensors, constants)
    if spec.moe and spec.model_type in _STACKS_EXPERTS:
        tensors = _stack_experts(tensors, spec.moe.num_experts, spec.model_type == "gpt_oss")
    if spec.model_type in _RENAMES_TENSORS:
        return [replace(tensor, name=name_variants(spec, tensor.name)[-1]) for tensor in tensors]
    return [replace(tensor, name=re.sub(r"^model\.", prefix, tensor.name)) for tensor in tensors]


def _describe(name: str, tensor: TensorSpec, spec: ModelSpec) -> RandomTensor:
    """Every matrix keeps its input's variance times gain squared, so the residual grows as sqrt(layers)."""
    role, gain = tensor.role.removeprefix(MTP), _gain(name, tensor, spec)
    if name.endswith(".bias"):
        return RandomTensor(name, tensor.shape, 0.1)
    if role in _VECTORS:
        return RandomTensor(name, tensor.shape, *_VECTORS[role])
    if not tensor.linear:  # A norm's weights are not all alike, which would hide a kernel that forgets them.
        return RandomTensor(name, tensor.shape, 0.1 * gain, gain - spec.family.norm_offset(role))
    (rows, columns), packed_as = tensor.shape, None
    if weight_format := tensor.weight_format:
        packed_as = "mxfp4" if weight_format.kind == "mxfp4" else weight_format.stored_as
        if columns % weight_format.group_size or rows % 8:
            raise RandomModelError(
                f"{name} is {rows} x {columns}; {packed_as} needs multiples of 8 x {weight_format.group_size}"
            )
    return RandomTensor(name, tensor.shape, gain / columns**0.5, packed_as=packed_as)


def _gain(name: str, tensor: TensorSpec, spec: ModelSpec) -> float:
    embedding_scale = spec.hidden_size**0.5 if spec.family.scaled_embeddings else 1.0
    if tensor.role in ("embed_tokens", "lm_head"):
        # A tied table that stood out in the residual would predict its own input.
        return float(_LOGIT_DEVIATION / embedding_scale)
    if tensor.role in ("norm", f"{MTP}norm"):
        gates = 0.5 if spec.layers[-1].lanes else 1.0  # on average
        return float(embedding_scale / spec.logit_scale / gates)
    if tensor.linear and tensor.linear.on_host:  # Its rows are inputs, whose elements have a variance of 1.
        return float(tensor.shape[1] ** 0.5)
    if tensor.role == "router_scale":  # Gemma 4's router divides its input by this.
        return float(spec.hidden_size**0.5)
    module = name.rpartition(".")[0].rpartition(".")[2]
    gain = _GAINS_BY_MODULE.get(module) or _GAINS_BY_ROLE.get(tensor.role.removeprefix(MTP), 1.0)
    if module == "q_norm" and tensor.layer is not None:
        attention = spec.layers[tensor.layer].mixer
        assert isinstance(attention, Attention)
        gain /= attention.scale * attention.head_dim**0.5  # Gemma 4 leaves the scaling to this weight.
    return gain


def _stack_experts(
    tensors: Iterable[RandomTensor], num_experts: int, transposes_floats: bool
) -> Iterator[RandomTensor]:
    """The gate's and the up projection's rows are alike, so their order in a stack does not matter."""
    for tensor in tensors:
        match = _EXPERT.fullmatch(tensor.name)
        if not match or tensor.packed_as in ("gptq", "awq", "exl3"):
            yield tensor
            continue
        experts, index, projection, kind = match.groups()
        if index == "0" and projection != "up":
            (rows, *columns), is_gate = tensor.shape, projection == "gate"
            shape = [2 * rows if is_gate else rows, *columns]
            if transposes_floats and not tensor.packed_as:
                shape.reverse()
            name = f"{experts}.{'gate_up' if is_gate else 'down'}_proj{'_bias' * (kind == 'bias')}"
            yield replace(tensor, name=name, shape=(num_experts, *shape))


def _generate(
    tensor: RandomTensor, dtype: torch.dtype, generator: torch.Generator
) -> dict[str, torch.Tensor]:
    if tensor.integers:
        return {tensor.name: torch.tensor(tensor.integers)}
    if tensor.packed_as:
        generate = {"mxfp4": _generate_mxfp4, "exl3": _generate_exl3}.get(tensor.packed_as, _generate_int4)
        return generate(tensor, generator)
    values = torch.empty(tensor.shape, dtype=dtype, device=generator.device)
    return {tensor.name: values.normal_(tensor.mean, tensor.deviation, generator=generator).cpu()}


def _generate_int4(tensor: RandomTensor, generator: torch.Generator) -> dict[str, torch.Tensor]:
    (rows, columns), is_gptq, device = tensor.shape, tensor.packed_as == "gptq", generator.device
    shape = (columns // 8, rows) if is_gptq else (columns, rows // 8)
    words = torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=device, generator=generator)
    # Code 0 becomes 8, the zero. Else the weights' mean would be off, and that adds up along a row.
    any_bit = words | words >> 2
    words |= (~(any_bit | any_bit >> 1) & _EACH_CODE) << 3
    scale = tensor.deviation / _CODE_DEVIATION
    scales = torch.empty(columns // GROUP_SIZE, rows, dtype=torch.float16, device=device)
    zero_word = 7 * _EACH_CODE if is_gptq else 8 * _EACH_CODE - 2**32
    parts = {
        "qweight": words.cpu(),
        "scales": scales.uniform_(0.75 * scale, 1.25 * scale, generator=generator).cpu(),
        "qzeros": torch.full((columns // GROUP_SIZE, rows // 8), zero_word, dtype=torch.int32),
    }
    if is_gptq:
        parts["g_idx"] = torch.arange(columns, dtype=torch.int32) // GROUP_SIZE
    return {tensor.name.removesuffix("weight") + part: values for part, values in parts.items()}


def _generate_exl3(tensor: RandomTensor, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """Any bits are a valid trellis, and the mul1 codebook gives them a deviation of about 1."""
    (rows, columns), device = (size + -size % EXL3_BLOCK for size in tensor.shape), generator.device
    shape = columns // EXL3_TILE, rows // EXL3_TILE, EXL3_TILE * EXL3_BITS
    trellis = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device=device, generator=generator)
    signs = torch.randn(columns + rows, device=device, generator=generator).sign().half().cpu()
    parts = {
        "trellis": trellis.cpu(),
        "suh": signs[:columns] * tensor.deviation,
        "svh": signs[columns:].clone(),
        "mul1": torch.tensor(0, dtype=torch.int32),
    }
    return {tensor.name.removesuffix("weight") + part: values for part, values in parts.items()}


def _generate_mxfp4(tensor: RandomTensor, generator: torch.Generator) -> dict[str, torch.Tensor]:
    groups, device = (*tensor.shape[:-1], tensor.shape[-1] // _MXFP4_GROUP_SIZE), generator.device
    words = torch.randint(
        -(2**31), 2**31 - 1, (*groups, 4), dtype=torch.int32, device=device, generator=generator
    )
    # A scale is a power of two, so the two nearest ones are mixed to give the variance.
    scale = tensor.deviation / _E2M1_DEVIATION
    exponent = floor(log2(scale))
    scales = torch.empty(groups, dtype=torch.uint8, device=device)
    scales.bernoulli_(((scale / 2**exponent) ** 2 - 1) / 3, generator=generator).add_(127 + exponent)
    blocks = words.view(torch.uint8).cpu()
    if tensor.name.endswith(".weight"):
        return {tensor.name: blocks.flatten(1), f"{tensor.name}_scale": scales.cpu()}
    return {f"{tensor.name}_blocks": blocks, f"{tensor.name}_scales": scales.cpu()}


def write_weights(
    tensors: list[RandomTensor], dtype_name: str, folder: Path, seed: int, shard_bytes: int
) -> dict[str, Any]:
    """Returns the index of the shards."""
    dtype: torch.dtype = getattr(torch, dtype_name)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    seeds = torch.randint(2**31, (len(tensors),), generator=torch.Generator().manual_seed(seed)).tolist()
    seed_of = dict(zip(tensors, seeds, strict=True))

    shards: list[list[RandomTensor]] = []
    total_bytes = remaining_bytes = 0
    for tensor in tensors:
        size_bytes = tensor.size_bytes(dtype)
        if size_bytes > remaining_bytes:
            shards.append([])
            remaining_bytes = shard_bytes
        shards[-1].append(tensor)
        remaining_bytes -= size_bytes
        total_bytes += size_bytes
    free_bytes = shutil.disk_usage(folder).free
    if total_bytes > free_bytes:
        raise RandomModelError(
            f"the weights take {total_bytes / 1e9:.1f} GB and the disk has {free_bytes / 1e9:.1f} GB free"
        )

    def write(name: str, shard: list[RandomTensor]) -> list[str]:
        content: dict[str, torch.Tensor] = {}
        for tensor in shard:
            content |= _generate(tensor, dtype, torch.Generator(device).manual_seed(seed_of[tensor]))
        save_file(content, folder / name, metadata={"format": "pt"})
        # safetensors makes its files private, which would shut out a container's user.
        shutil.copymode(folder / "config.json", folder / name)
        return list(content)

    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    # Copying to the host and writing are each bound by one core; a thread holds one shard in memory.
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        written = zip(names, pool.map(write, names, shards), strict=True)
        weight_map = {tensor: name for name, names_in_file in written for tensor in names_in_file}
    return {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
