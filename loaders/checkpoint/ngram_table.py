"""Finds an n-gram table, which a checkpoint stores in pieces, and checks the constants of its hash."""

from itertools import count, takewhile

from msgspec.structs import replace

from loaders.checkpoint.tensor_index import SCALES_NAMES, TensorIndex, check_tensor
from loaders.checkpoint.weight_files import read_array
from loaders.errors import ModelFolderError
from loaders.models.ngram_embedding import NGRAM_TABLE
from loaders.models.spec import ModelSpec
from loaders.models.tensor_info import FLOAT_DTYPES, StoredTensor
from loaders.models.tensors import layer_prefix

_FP8 = "F8_E4M3"


def with_stored_tables(index: TensorIndex, spec: ModelSpec) -> ModelSpec:
    """A table of FP8 stays FP8 in host memory. No quantization_config tells whether it is one."""
    layers = list(spec.layers)
    for number, layer in enumerate(layers):
        module = layer_prefix(number) + NGRAM_TABLE
        if layer.ngram and (stored := index.peek(module, ("shard_0.weight", "weight"))):
            layers[number] = replace(layer, ngram=replace(layer.ngram, fp8_table=stored.dtype == _FP8))
    return replace(spec, layers=tuple(layers))


def find_table(index: TensorIndex, module: str, shape: tuple[int, ...], is_fp8: bool) -> StoredTensor:
    """The table holds floats, or FP8 with one scale for all of them."""
    if index.peek(f"{module}.shard_0", SCALES_NAMES) or (index.peek(module, SCALES_NAMES) and not is_fp8):
        raise ModelFolderError(
            f"{index.folder}: {module} is quantized in a way that gpuloom does not read. Download a version "
            "whose n-gram table holds floats or FP8 with one scale, or a GGUF version."
        )
    shards = (index.get(f"{module}.shard_{number}.weight") for number in count())
    pieces = list(filter(None, takewhile(bool, shards))) or [index.require(f"{module}.weight")]
    for piece in pieces:
        check_tensor(piece, (_FP8,) if is_fp8 else FLOAT_DTYPES, (*piece.shape[:1], shape[1]))
    if (rows := sum(piece.shape[0] for piece in pieces)) != shape[0]:
        raise next(iter(index.errors), None) or ModelFolderError(
            f"{index.folder}: {module} has {rows:,} rows, but config.json calls for {shape[0]:,}. "
            "A shard may be missing: download the model again."
        )
    scale = index.require(f"{module}.weight_scale") if is_fp8 else None
    if scale:
        check_tensor(scale, FLOAT_DTYPES, (1,) * len(scale.shape))
    return StoredTensor(shape, pieces[0], global_scale=scale, pieces=tuple(pieces))


def check_hash_constants(index: TensorIndex) -> None:
    """Other constants would look up other rows, and so garble the output without any sign."""
    for number, layer in enumerate(index.spec.layers):
        for name, expected in layer.ngram.stored_constants.items() if layer.ngram else ():
            stored = index.get(layer_prefix(number) + name)
            if (
                stored
                and tuple(read_array(check_tensor(stored, ("I64",), (len(expected),)), "i")) != expected
            ):
                raise ModelFolderError(
                    f"{stored.path}: {stored.name} is not what config.json implies. Restore the original "
                    "model's vocab_size, seed and n-gram keys there."
                )
