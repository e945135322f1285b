"""Random EXL3 matrices and models, laid out as ExLlamaV3's converter writes them.

exl3_vectors.safetensors has random inputs with the results of ExLlamaV3 1.4.1. `CODEBOOK.BITS.values` is what
its `reconstruct_kernel` makes of one tile. `matrix.values` is every fifth row and column of what
`LinearEXL3.get_weight_tensor` makes of that kernel's output, for 2 bits and mul1. The signs of its scales are
`unpack_bf` of `matrix.su` and `matrix.sv`. All values are [inputs, outputs].
"""

import math
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from backends.quantization.checkpoint import CheckpointReader
from backends.quantization.exl3 import pack_trellis, reconstruct
from backends.quantization.loader import MatrixLoader
from loaders.checkpoint import find_checkpoint
from loaders.checkpoint.config_file import read_model_spec
from loaders.checkpoint.exl3 import find_exl3
from loaders.checkpoint.tensor_index import TensorIndex
from loaders.models.families import spec_from_config
from loaders.models.tensors import model_tensors, module_name
from loaders.models.weight_format import WeightFormat
from scripts.random_model import read_shape
from tests.support.packers import copy_with

CODEBOOKS = ("3inst", "mcg", "mul1")
CONFIG = {"quant_method": "exl3", "version": "1.4.1", "bits": 4.25, "head_bits": 6, "codebook": "mul1"}


def vectors():
    return load_file(Path(__file__).with_name("exl3_vectors.safetensors"))


def random_module(rows, columns, bits, codebook, deviation):
    """Returns a module's tensors, and the matrix that they stand for."""
    height, width = (size + -size % 128 for size in (rows, columns))
    suh, svh = ((0.5 + torch.rand(size)) * torch.randn(size).sign() for size in (width, height))
    tensors = {
        "trellis": torch.randint(-(2**15), 2**15, (width // 16, height // 16, 16 * bits), dtype=torch.int16),
        "suh": (deviation * suh).half(),
        "svh": svh.half(),
    }
    values = reconstruct(pack_trellis(tensors["trellis"]), tensors["suh"], tensors["svh"], codebook)
    marker = {} if codebook == "3inst" else {codebook: torch.tensor(1, dtype=torch.int32)}
    return tensors | marker, values[:rows, :columns]


def load_random(folder, linear, formats, device="cpu"):
    """Loads `linear` from a file with the (bits, codebook) of each part. Returns it with its values."""
    tensors, whole = {}, {}
    experts = range(linear.routing.num_experts if linear.routing else 1)
    shapes = {part.module: (part.stored_rows, linear.stored_columns) for part in linear.parts}
    for (module, shape), own in zip(shapes.items(), formats, strict=True):
        for name in (module_name("", module, expert) for expert in experts):
            parts, whole[name] = random_module(*shape, *own, 1 / math.sqrt(shape[1]))
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    save_file(tensors, path := folder / f"{len(list(folder.iterdir()))}.safetensors")
    index = TensorIndex(folder, [path], spec_from_config(read_shape("tiny")))
    checkpoint = {
        f"{name}.weight": find_exl3(index, name, tuple(values.shape), WeightFormat("exl3", 128, "exl3"))
        for name, values in whole.items()
    }
    found = tuple((each, checkpoint[f"{module_name('', each)}.weight"].weight_format) for each in shapes)
    loader = MatrixLoader(
        CheckpointReader(checkpoint, torch.device(device)), torch.float32, lambda size: None
    )
    values = [
        torch.cat(
            [
                whole[module_name("", part.module, expert)][rows.start : rows.stop]
                for part in linear.parts
                for rows in part.rows
            ]
        )
        for expert in experts
    ]
    columns = slice(linear.columns.start, linear.columns.stop)
    return loader.linear(linear, found, ""), torch.stack(values)[..., columns].to(device), found


def exl3_folders(source, parent):
    """Two folders: a model with random EXL3 matrices of mixed formats, and the same values as floats."""
    torch.manual_seed(0)
    floats = Path(shutil.copytree(source, parent / "floats"))
    spec = read_model_spec(floats)
    reader = CheckpointReader(find_checkpoint(floats, spec), torch.device("cpu"))
    packed, reconstructed = {}, {}
    for name, tensor in model_tensors(spec).items():
        module, values = name.removesuffix(".weight"), reader.read(name)
        is_small = module.endswith(("in_proj_a", "in_proj_b", "in_proj_ba"))
        if not tensor.linear or not tensor.linear.stays_packed or tensor.linear.is_table or is_small:
            is_padded = name.endswith("_proj.bias")
            packed[name] = pad(values, (0, -len(values) % 128)) if is_padded else values
            continue
        # All experts of a projection get one format, and so do Q and K.
        choice = zlib.crc32(f"{tensor.layer}{module.rpartition('.')[2].replace('k_', 'q_')}".encode())
        pieces = []
        for own, rows in _separate_modules(spec, module, len(values)).items():
            shape = rows, values.shape[1]
            parts, piece = random_module(*shape, 1 + choice % 8, CODEBOOKS[choice % 3], values.std())
            packed |= {f"{own}.{part}": each for part, each in parts.items()}
            pieces.append(piece)
        reconstructed[name] = torch.cat(pieces)
    for name, values in reconstructed.items():
        _overwrite(reader.checkpoint[name].values, values)
    return copy_with(source, parent / "packed", packed, quantization_config=CONFIG), floats


def _separate_modules(spec, module, rows):
    parent, _, name = module.rpartition(".")
    if name == "gate_up_proj":
        return {f"{parent}.{each}_proj": rows // 2 for each in ("gate", "up")}
    if name == "qkv_proj":
        kv_rows = spec.attention.num_kv_heads * spec.attention.head_dim
        sizes = {"q": rows - 2 * kv_rows, "k": kv_rows, "v": kv_rows}
        return {f"{parent}.{each}_proj": size for each, size in sizes.items()}
    return {module: rows}


def _overwrite(info, values):
    """Writes through the view, since transformers stacks, transposes and interleaves some experts."""
    assert info.dtype == "F32"
    data = np.memmap(info.path, np.float32, "r+", info.offset_bytes, info.extent_bytes // 4)
    torch.from_numpy(data).as_strided(info.shape, info.strides).copy_(values)
    data.flush()
