"""Generates a random Llama or Qwen3 model in GGUF's block types, and writes it as one file."""

import json
import re
from dataclasses import replace
from math import log2, prod
from pathlib import Path

import gguf
import torch
from torch import Tensor

from backends.quantization.ggml_blocks import dequantize_fields, load_grid, unpack_blocks
from loaders.models.ggml_types import GGML_TYPES
from loaders.models.mixers import Attention
from loaders.models.shard import Span
from loaders.models.spec import ModelSpec
from loaders.planner.request import main_ffn_axis
from scripts.random_weights import RandomModelError, RandomTensor, list_tensors

GGUF_QUANTIZATIONS = ("Q4_K_M", *GGML_TYPES)

_D_OFFSETS = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}  # Other types' blocks begin with `d`.
_SAMPLED_BLOCKS = 256
_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")


def write_gguf(spec: ModelSpec, quantization: str, tokenizer_folder: Path, path: Path, seed: int) -> None:
    """The file has no RoPE scaling, which changes neither time nor memory."""
    architecture, attention = _ARCHITECTURES.get(spec.model_type), spec.attention
    if architecture is None or not isinstance(attention, Attention) or attention.qkv_bias:
        raise RandomModelError(
            f"this script writes {quantization} only for Llama and Qwen3 shapes without biases"
        )
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    names = gguf.TensorNameMap(architecture, spec.num_layers)
    _add_shape(writer, spec)
    _add_tokenizer(writer, tokenizer_folder)
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(seed)
    for tensor in list_tensors(spec, "model."):
        if spec.moe and (expert := _EXPERT.search(tensor.name)):
            if int(expert[1]):
                continue
            tensor = replace(tensor, shape=(spec.moe.num_experts, *tensor.shape))
        name = names.get_name(_EXPERT.sub("", tensor.name), try_suffixes=(".weight",))
        assert name
        is_float = len(tensor.shape) == 1 or name.endswith(".ffn_gate_inp.weight")
        kind = "F32" if is_float else _type_of(name, quantization, spec)
        values = _generate(tensor, kind, generator).cpu().numpy()
        writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, spec: ModelSpec) -> None:
    writer.add_block_count(spec.num_layers)
    writer.add_context_length(spec.max_position_embeddings)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(main_ffn_axis(spec).size)
    writer.add_head_count(spec.attention.num_heads)
    writer.add_head_count_kv(spec.attention.num_kv_heads)
    writer.add_key_length(spec.attention.head_dim)
    writer.add_value_length(spec.attention.head_dim)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    writer.add_rope_freq_base(spec.rope.rope_theta)
    if spec.moe:
        writer.add_expert_count(spec.moe.num_experts)
        writer.add_expert_used_count(spec.moe.top_k)
        writer.add_expert_feed_forward_length(spec.moe.intermediate_size)


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer, config = (
        json.loads((folder / name).read_bytes()) for name in ("tokenizer.json", "tokenizer_config.json")
    )
    ids, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if token in special else "NORMAL"] for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(ids[config["bos_token"]])
    writer.add_eos_token_id(ids[config["eos_token"]])
    writer.add_add_bos_token(True)
    writer.add_chat_template(config["chat_template"])


def _type_of(name: str, quantization: str, spec: ModelSpec) -> str:
    """As llama-quantize does, Q4_K_M gives Q6_K to the head, and to two matrices of half of the layers."""
    if quantization != "Q4_K_M":
        return quantization
    if name.endswith((".attn_v.weight", ".ffn_down.weight", ".ffn_down_exps.weight")):
        layer, eighth = int(name.split(".")[1]), spec.num_layers // 8
        is_outer = not eighth <= layer < 7 * spec.num_layers // 8
        return "Q6_K" if is_outer or (layer - eighth) % 3 == 2 else "Q4_K"
    return (
        "Q6_K" if name == ("token_embd.weight" if spec.tie_word_embeddings else "output.weight") else "Q4_K"
    )


def _generate(tensor: RandomTensor, kind: str, generator: torch.Generator) -> Tensor:
    if kind == "F32":
        values = torch.empty(tensor.shape, device=generator.device)
        return values.normal_(tensor.mean, tensor.deviation, generator=generator)
    (*rows, columns), block_columns = tensor.shape, GGML_TYPES[kind].block_columns
    if columns % block_columns:
        raise RandomModelError(
            f"{tensor.name} has {columns} columns; {kind} needs a multiple of {block_columns}"
        )
    return random_blocks(kind, prod(rows), columns, tensor.deviation, generator).view(*rows, -1)


def random_blocks(kind: str, rows: int, columns: int, deviation: float, generator: torch.Generator) -> Tensor:
    """Returns uint8 [rows, bytes of a row]. Every bit is random, except that `d` gives the deviation."""
    own, device = GGML_TYPES[kind], generator.device
    sample = _blocks(kind, _SAMPLED_BLOCKS, 1.0, generator)
    fields = unpack_blocks(kind, sample, Span(0, own.block_columns))
    d = deviation / dequantize_fields(own, fields, load_grid(kind, device)).std().item()
    return _blocks(kind, rows * columns // own.block_columns, d, generator).view(rows, -1)


def _blocks(kind: str, count: int, d: float, generator: torch.Generator) -> Tensor:
    own, device = GGML_TYPES[kind], generator.device
    blocks = torch.randint(
        256, (count, own.block_bytes), dtype=torch.uint8, device=device, generator=generator
    )
    spread, sign = torch.rand(2, count, 1, device=device, generator=generator)
    if own.exponent_scale:
        blocks[:, :1] = spread + (128 + log2(d))
        return blocks
    # Blocks of both signs keep the weights' mean at 0. Any other would add up along a row.
    factors = (0.75 + spread / 2) * torch.where(sign < 0.5, d, -d)
    if own.has_min:  # K-quants subtract their minimum, and the others add it.
        middle = (2**own.code_bits - 1) / 2
        factors = torch.cat([factors, factors * (middle if own.scale_bits else -middle)], 1)
    stored = factors.half().view(torch.uint8)
    blocks.narrow(1, _D_OFFSETS.get(kind, 0), stored.shape[1]).copy_(stored)
    return blocks
