"""Packs matrices as the quantizers do, with none of gpuloom's code.

- compressed-tensors: by that library's own compressors. Its releases no longer write `weight_g_idx`; that
  part follows `_process_quantization` of its earlier ones (column c belongs to group g_idx[c]).
- FP8 in blocks: by transformers' `Fp8Quantize` (integrations/finegrained_fp8.py).
- fbgemm_fp8: read from transformers' integrations/fbgemm_fp8.py. AutoFP8's differs by its single scale.
- FP8 with inverse scales: read from `quantize_fp8_weight` in GPTQModel 7.7.0 (nn_modules/qlinear/fp8.py).
- AWQ: read from `WQLinear_GEMM.from_linear` in AutoAWQ 0.2.9 (awq/modules/linear/gemm.py).
- GPTQ: read from `QuantLinear.pack` in AutoGPTQ 0.7.1 (nn_modules/qlinear/qlinear_cuda.py), and for the zero
  points from GPTQModel's `convert_gptq_v2_to_v1_format_module`. AutoGPTQ cannot store a zero point of 0.
- gpt-oss's MXFP4: random bytes, whose values come from transformers' `convert_moe_packed_tensors`.
- ModelOpt, and Ministral's FP8: read from vLLM 0.26 (quantization/modelopt.py and models/mistral3.py).
- AutoRound: read from its export_to_autoround/export.py, which packs as AutoGPTQ, GPTQModel or AutoAWQ.

ModelOpt and AutoRound are not test dependencies, so their layouts rest on that reading alone.
AutoAWQ and AutoGPTQ are no longer maintained and are not test dependencies. In those versions, their
packers otherwise give the same tensors as these, bit for bit.

Each packer takes a matrix, and gives its stored parts and the floats that they stand for.
"""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import numpy
import torch
from safetensors.torch import load_file, save_file


def round_to_groups(weight, bits, groups, symmetric):
    """Codes, scales and zeros, the last two [rows, groups]."""
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low = torch.stack([member.amin(1) for member in members], 1).clamp(max=0)
    high = torch.stack([member.amax(1) for member in members], 1).clamp(min=0)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups]


def into_words(codes, bits, order=None):
    """Along the last axis. The i-th field from the bottom of a word holds its `order[i]`-th code."""
    codes, per_word = codes.numpy().astype(numpy.uint32), 32 // bits
    words = numpy.zeros((len(codes), codes.shape[1] // per_word), numpy.uint32)
    for field, source in enumerate(order or range(per_word)):
        words |= codes[:, source::per_word] << numpy.uint32(bits * field)
    return torch.from_numpy(words.view(numpy.int32))


def make_g_idx(columns, group_size, shuffled):
    groups = torch.arange(columns) // (group_size if group_size > 0 else columns)
    return groups[torch.randperm(columns)] if shuffled else groups


def pack_awq(config, weight):
    groups = make_g_idx(weight.shape[1], config["group_size"], shuffled=False)
    codes, scales, zeros, floats = round_to_groups(weight, 4, groups, symmetric=False)
    pack = partial(into_words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T.half()}, floats


def pack_gptq(config, weight):
    bits, groups = config["bits"], make_g_idx(weight.shape[1], config["group_size"], config["desc_act"])
    codes, scales, zeros, floats = round_to_groups(weight, bits, groups, config["sym"])
    parts = {"qweight": into_words(codes, bits).T, "qzeros": into_words(zeros.T, bits)}
    if config.get("checkpoint_format") != "gptq_v2":
        parts["qzeros"] -= {4: 0x11111111, 8: 0x01010101}[bits]
    return parts | {"scales": scales.T.half(), "g_idx": groups.int()}, floats


def pack_gptqmodel_fp8(config, weight):
    rows, columns = weight.shape
    shapes = {"tensor": (rows, columns), "row": (1, columns), "block": config["weight_block_size"]}
    height, width = shapes[config["weight_scale_method"]]
    largest = weight.view(rows // height, height, -1, width).abs().amax((1, 3))
    divisors = torch.kron(448 / largest, torch.ones(height, width))
    codes = (weight * divisors).clamp(-448, 448).to(torch.float8_e4m3fn)
    stored = 448 / (largest if config["weight_block_size"] else largest.squeeze())
    return {"weight": codes, "weight_scale_inv": stored}, codes.float() * (1 / divisors)


def pack_auto_round(config, weight):
    if "awq" in config["packing_format"]:
        return pack_awq(config, weight)
    layout = "gptq" if config["packing_format"] == "auto_round:auto_gptq" else "gptq_v2"
    parts, floats = pack_gptq(config | {"desc_act": False, "checkpoint_format": layout}, weight)
    return {part: tensor for part, tensor in parts.items() if part != "g_idx"}, floats


def pack_modelopt(config, weight):
    if config["quant_algo"] == "FP8":
        return pack_fp8(config, weight)
    if config["quant_algo"] == "fp8_pb_wo":
        parts, floats = pack_fp8(FORMATS["fp8-blocks"], weight)
        return {
            "weight": parts["weight"],
            "weight_scale": parts["weight_scale_inv"][:, None, :, None],
        }, floats
    parts, floats = pack_compressed_fp4(FORMATS["ct-nvfp4"], weight)
    scales = {"weight_scale": parts["weight_scale"], "weight_scale_2": 1 / parts["weight_global_scale"][0]}
    return {"weight": parts["weight_packed"], "input_scale": torch.tensor(0.1)} | scales, floats


def pack_fp8(config, weight):
    if "dequantize" in config:  # Ministral
        scale = (weight.abs().max() / 440).bfloat16()
        codes = (weight / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scale, "activation_scale": scale}, codes.float() * scale
    if "weight_scale_semantics" in config:
        return pack_gptqmodel_fp8(config, weight)
    if block := config.get("weight_block_size"):
        from transformers import FineGrainedFP8Config
        from transformers.integrations.finegrained_fp8 import Fp8Quantize

        quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
        # It takes whole blocks only; checkpoints cut the last ones short.
        (rows, columns), pad = weight.shape, torch.nn.functional.pad
        padded = pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
        codes, scales = Fp8Quantize(quantizer).convert({"m.weight": padded}).values()
        floats = codes.float() * torch.kron(scales, torch.ones(block))
        return {"weight": codes[:rows, :columns], "weight_scale_inv": scales}, floats[:rows, :columns]
    largest = (
        weight.abs().amax(1, keepdim=True) if config["quant_method"] == "fbgemm_fp8" else weight.abs().max()
    )
    scale = largest / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


def pack_compressed_fp4(config, weight):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    is_nvfp4 = config["format"].startswith("nvfp4")
    scheme = preset_name_to_scheme("NVFP4A16" if is_nvfp4 else "MXFP4A16", ["Linear"])
    global_scale = generate_gparam(weight.min(), weight.max()) if is_nvfp4 else None
    groups = weight.unflatten(1, (-1, scheme.weights.group_size))
    scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, global_scale)
    state = {"weight": weight, "weight_scale": scale} | (
        {"weight_global_scale": global_scale} if is_nvfp4 else {}
    )
    parts = BaseCompressor.get_value_from_registry(config["format"]).compress(state, scheme)
    # These are the steps of the library's `decompress`, which would round to bfloat16.
    codes = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape, torch.float32)
    scale = parts["weight_scale"] if is_nvfp4 else decompress_mx_scale(parts["weight_scale"])
    return parts, dequantize(codes, scale.float(), args=scheme.weights, global_scale=global_scale)


def pack_compressed_tensors(config, weight):
    if "fp4" in config["format"]:
        return pack_compressed_fp4(config, weight)

    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    stated = dict(config["config_groups"]["group_0"]["weights"])
    shuffled = stated.pop("actorder", None) == "group"
    scheme = QuantizationScheme(targets=["Linear"], weights=stated)
    (rows, columns), size = weight.shape, stated.get("group_size", weight.shape[1])
    groups = make_g_idx(columns, size, shuffled)
    order = groups.argsort(stable=True)
    in_order = weight[:, order]
    if stated["strategy"] == "block":
        height, width = stated["block_structure"]
        padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
        members = padded.unflatten(0, (-1, height)).unflatten(2, (-1, width)).transpose(1, 2).flatten(2)
    else:
        members = in_order.view(1, -1) if stated["strategy"] == "tensor" else in_order.view(rows, -1, size)
    scale, zero = calculate_qparams(members.amin(-1), members.amax(-1), scheme.weights)
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    parts = compressor.compress(
        {"weight": in_order, "weight_scale": scale, "weight_zero_point": zero}, scheme
    )
    floats = compressor.decompress(parts, scheme)["weight"]
    if shuffled:
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

        codes = unpack_from_int32(parts["weight_packed"], stated["num_bits"], weight.shape)
        parts["weight_packed"] = pack_to_int32(codes[:, order.argsort()], stated["num_bits"])
        parts["weight_g_idx"], floats = groups.int(), floats[:, order.argsort()]
    return parts, floats


def random_mxfp4(experts, columns, rows):
    """Returns gpt-oss's blocks and scales, and their values as it would store them unquantized."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def gptq(bits=4, group_size=32, sym=True, desc_act=False, **more):
    return {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "sym": sym,
        "desc_act": desc_act,
    } | more


def gptqmodel_fp8(scale_method, block_size=None):
    return {
        "quant_method": "fp8",
        "format": "float8_e4m3fn",
        "weight_scale_method": scale_method,
        "weight_block_size": block_size,
        "weight_scale_semantics": "inverse",
    }


def compressed(stored_as, num_bits, strategy, **more):
    weights = {"num_bits": num_bits, "type": "float" if stored_as == "float" else "int", "strategy": strategy}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{stored_as}-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights | more}},
        "ignore": ["lm_head"],
    }


def compressed_fp4(kind, strategy, group_size):
    return compressed("float", 4, strategy, group_size=group_size) | {"format": f"{kind}-pack-quantized"}


def auto_round(packing_format, **more):
    return gptq(quant_method="auto-round", data_type="int", packing_format=packing_format) | more


def modelopt(quant_algo, **more):
    return {"quant_method": "modelopt", "quant_algo": quant_algo} | more


FORMATS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
    "gptq": gptq(),
    "gptq-act-order": gptq(sym=False, desc_act=True),
    "gptq-v2": gptq(sym=False, group_size=128, checkpoint_format="gptq_v2"),
    "gptq-8-per-row": gptq(8, -1, desc_act=True),
    "gptq-8-act-order": gptq(8, 64, sym=False, desc_act=True),
    "fp8-per-tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8-blocks": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    "fp8-inverse-per-tensor": gptqmodel_fp8("tensor"),
    "fp8-inverse": gptqmodel_fp8("row"),
    "fp8-inverse-blocks": gptqmodel_fp8("block", [16, 32]),
    "fbgemm": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
    "ct-w4": compressed("pack", 4, "group", group_size=32, actorder="weight"),
    "ct-w4-act-order": compressed("pack", 4, "group", group_size=32, symmetric=False, actorder="group"),
    "ct-w4-per-tensor": compressed("pack", 4, "tensor", symmetric=False),
    "ct-w8": compressed("pack", 8, "channel", symmetric=False),
    "ct-int8": compressed("int", 8, "channel"),
    "ct-int4-unpacked": compressed("int", 4, "group", group_size=32, symmetric=False),
    "ct-fp8-per-tensor": compressed("float", 8, "tensor"),
    "ct-fp8": compressed("float", 8, "channel"),
    "ct-fp8-blocks": compressed("float", 8, "block", block_structure=[128, 128]),
    "ct-nvfp4": compressed_fp4("nvfp4", "tensor_group", 16),
    "ct-mxfp4": compressed_fp4("mxfp4", "group", 32),
}
# These reach the device as one of the above does.
SPELLINGS = {
    "auto-round": auto_round("auto_round:auto_gptq"),
    "auto-round-asymmetric": auto_round("auto_round", bits=8, sym=False),
    "auto-round-gptqmodel": auto_round("auto_round:gptqmodel", sym=False),
    "auto-round-awq": auto_round("auto_round:auto_awq", sym=False),
    "ministral": {"quant_method": "fp8", "dequantize": False, "weight_block_size": None},
    "modelopt-fp8": modelopt("FP8"),
    "modelopt-fp8-blocks": modelopt("fp8_pb_wo"),
    "modelopt-nvfp4": modelopt("NVFP4", group_size=16),
}
GPT_OSS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
_PACKERS = {"awq": pack_awq, "gptq": pack_gptq, "compressed-tensors": pack_compressed_tensors}
_PACKERS |= {"auto-round": pack_auto_round, "modelopt": pack_modelopt}


def read_tensors(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def copy_with(source, folder, tensors, **changes):
    """The model in `source`, with other tensors (or none) and changes to its config.json."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    if tensors:
        unshared = {
            name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()
        }
        save_file(unshared, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def quantize_folder(
    source, parent, config, chosen=lambda module: module.endswith(("_proj", "w1", "w2", "w3"))
):
    """Two folders: the quantized model, and the same values as floats.

    `chosen` says whether a module is quantized, or returns the settings that it has instead of `config`.
    """
    torch.manual_seed(0)
    packed, floats = {}, read_tensors(source)
    for name, value in sorted(floats.items()):
        if config["quant_method"] == "mxfp4" and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            packed[f"{name}_blocks"], packed[f"{name}_scales"], floats[name] = random_mxfp4(*value.shape)
        elif name.endswith(".weight") and (choice := chosen(module := name.removesuffix(".weight"))):
            own = config if choice is True else choice
            parts, floats[name] = _PACKERS.get(own["quant_method"], pack_fp8)(own, value)
            packed |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
        else:
            packed[name] = value
    return (
        copy_with(source, parent / "packed", packed, quantization_config=config),
        copy_with(source, parent / "floats", floats),
    )
