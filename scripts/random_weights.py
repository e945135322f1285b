"""Generates the weights of a random model, and writes them as safetensors shards."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from loaders.models.spec import ModelSpec
from loaders.models.tensors import EMBEDDING, FINAL_NORM, LM_HEAD, TensorSpec, model_tensors, norm_modules

GROUP_SIZE = 128

_LOGIT_DEVIATION = 2.0
# Sharp attention makes the output depend on positions; a damped output keeps deep stacks from
# averaging every position into one vector, which would repeat one token for ever.
_GAINS = {"q_proj": 2.0, "q_norm": 2.0, "qkv_proj": 1.4, "o_proj": 0.5}
_EACH_CODE = 0x11111111  # the lowest bit of each 4-bit code of a word
_CODE_DEVIATION = 17.5**0.5  # of -7 to 7, with 0 twice as likely as the others


class RandomModelError(Exception):
    """The shape or the destination cannot be used."""


@dataclass(frozen=True)
class RandomTensor:
    name: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0
    packed_as: str | None = None

    def size_bytes(self, dtype: torch.dtype) -> int:
        count = prod(self.shape)
        if not self.packed_as:
            return count * dtype.itemsize
        return count // 2 + count // GROUP_SIZE * 5 // 2 + 4 * self.shape[1] * (self.packed_as == "gptq")


def _describe(name: str, tensor_spec: TensorSpec, spec: ModelSpec, quantized: str | None) -> RandomTensor:
    """Every matrix keeps its input's variance times gain squared, so the residual grows as sqrt(layers)."""
    family, (*_, part, kind) = spec.family, name.split(".")
    embedding_scale = spec.hidden_size**0.5 if family.scaled_embeddings else 1.0
    gain = _GAINS.get(part, 1.0)
    if name in (EMBEDDING, LM_HEAD):
        # A tied table that stood out in the residual would predict its own input.
        gain = _LOGIT_DEVIATION / embedding_scale
    elif name == FINAL_NORM:
        gain = embedding_scale / spec.logit_scale
    elif part == norm_modules(spec).get("post_attn_norm"):
        gain = _GAINS["o_proj"]
    if kind == "bias":
        return RandomTensor(name, tensor_spec.shape, 0.1)
    if part.endswith("norm"):  # not all alike, which would hide a kernel that forgets the weight
        return RandomTensor(name, tensor_spec.shape, 0.1 * gain, gain - (family.norm == "rms_plus_one"))
    rows, columns = tensor_spec.shape
    if quantized and tensor_spec.role and (columns % GROUP_SIZE or rows % 8):
        raise RandomModelError(
            f"{name} is {rows} x {columns}; {quantized} needs multiples of 8 x {GROUP_SIZE}"
        )
    return RandomTensor(
        name, tensor_spec.shape, gain / columns**0.5, packed_as=quantized if tensor_spec.role else None
    )


def _generate(
    tensor: RandomTensor, dtype: torch.dtype, generator: torch.Generator
) -> dict[str, torch.Tensor]:
    device = generator.device
    if not tensor.packed_as:
        values = torch.empty(tensor.shape, dtype=dtype, device=device)
        return {tensor.name: values.normal_(tensor.mean, tensor.deviation, generator=generator).cpu()}

    (rows, columns), is_gptq = tensor.shape, tensor.packed_as == "gptq"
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


def write_weights(
    spec: ModelSpec, quantized: str | None, folder: Path, seed: int, shard_bytes: int
) -> dict[str, Any]:
    """Returns the index of the shards."""
    dtype: torch.dtype = getattr(torch, spec.checkpoint_dtype)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    in_order_of_use = sorted(model_tensors(spec).items(), key=lambda item: item[0] in (FINAL_NORM, LM_HEAD))
    tensors = [_describe(name, tensor_spec, spec, quantized) for name, tensor_spec in in_order_of_use]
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
