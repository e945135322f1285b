"""Write a Hugging Face model folder of a given shape, with random weights and a generated tokenizer.

    python scripts/random_model.py Llama-3.1-8B models/random-8b
    python scripts/random_model.py Mixtral-8x7B models/random-mixtral --quantized gptq
    python scripts/random_model.py Llama-3.1-8B models/random-gguf --quantized Q4_K_M
    python scripts/random_model.py Qwen3.8-27B-vision models/random-vision --vision

Such a model takes the time and memory of the real one and needs no download. Its text is nonsense.
"""

import argparse
import copy
import itertools
import json
import string
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

if not __package__:  # run as a file, so the checkout is not on the path
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from loaders.checkpoint.config_file import parse_model_spec
from loaders.models.spec import LM_HEAD, ModelSpec
from loaders.models.vision import Vision
from loaders.models.weights import Linear
from scripts.random_gguf import GGUF_QUANTIZATIONS, write_gguf
from scripts.random_vision import describe_vision, list_encoder_tensors, special_tokens
from scripts.random_weights import EXL3_BITS, GROUP_SIZE, RandomModelError, list_tensors, write_weights

SHAPES_FOLDER = Path(__file__).resolve().parent.parent / "examples" / "shapes"
DTYPES = ("bfloat16", "float16", "float32")
QUANTIZATIONS: Mapping[str, Mapping[str, Any]] = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": True, "desc_act": False},
    "awq": {
        "quant_method": "awq",
        "bits": 4,
        "group_size": GROUP_SIZE,
        "zero_point": True,
        "version": "gemm",
    },
    "exl3": {"quant_method": "exl3", "bits": EXL3_BITS, "head_bits": 16, "codebook": "mul1"},
}
SIZE_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
DEFAULT_TOKEN_IDS = {"bos_token_id": 1, "eos_token_id": 2}
_PER_LAYER_KEYS = (
    "layer_types",
    "mlp_layer_types",
    "num_attention_heads_per_layer",
    "no_rope_layers",
    "layer_rope_theta",
)
_MTP_KEYS = "mtp_num_hidden_layers", "num_nextn_predict_layers"
_LAYER_PATTERN_KEYS = "hybrid_override_pattern", "layers_block_type"  # Their length overrides the count.
BEGIN_TOKEN, END_TOKEN = "<|begin|>", "<|end|>"
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_PARTS_TEMPLATE = (
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}{{ 'IMAGE' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}{% endif %}"
)


def read_shape(shape: str | Path) -> dict[str, Any]:
    """Read a config.json, given its path, its folder, or the name of a folder in examples/shapes."""
    for path in (Path(shape), Path(shape) / "config.json", SHAPES_FOLDER / shape / "config.json"):
        if path.is_file():
            try:
                config = json.loads(path.read_bytes())
            except ValueError as error:
                raise RandomModelError(f"{path} is not JSON: {error}") from error
            if not isinstance(config, dict):
                raise RandomModelError(f"{path} does not hold a JSON object")
            return config
    known = ", ".join(sorted(folder.name for folder in SHAPES_FOLDER.iterdir()))
    raise RandomModelError(f"no shape {str(shape)!r}: give a config.json or one of {known}")


def make_random_model(
    shape: str | Path | Mapping[str, Any],
    folder: Path,
    *,
    layers: int | None = None,
    dtype: str | None = None,
    quantized: str | None = None,
    with_vision: bool = False,
    seed: int = 0,
    shard_bytes: int = 2 << 30,
) -> Path:
    """Fill `folder`, which is new or empty. A seed gives the same weights on the same kind of device."""
    config = _complete_config(shape if isinstance(shape, Mapping) else read_shape(shape), layers, dtype)
    if dtype and quantized in GGUF_QUANTIZATIONS:
        raise RandomModelError("a GGUF file of block types has no dtype; leave it out")
    if with_vision and quantized in GGUF_QUANTIZATIONS:
        raise RandomModelError("a GGUF file has no image encoder; leave out --vision")
    spec = _parse(config)
    vision, preprocessor = describe_vision(config, spec.hidden_size) if with_vision else (None, {})
    if quantized and quantized not in GGUF_QUANTIZATIONS:
        config["quantization_config"] = _quantization_config(quantized, spec)
        spec = _parse(config)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RandomModelError(f"{folder} exists and is not an empty folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place at the end, so that an interrupted run leaves nothing that looks like a model.
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".random-model-") as scratch:
        draft = Path(scratch) / "model"
        draft.mkdir()
        if quantized and quantized in GGUF_QUANTIZATIONS:
            _write_tokenizer(_text_config(config), spec.family.end_tokens, Path(scratch))
            write_gguf(spec, quantized, Path(scratch), draft / f"model-{quantized}.gguf", seed)
        else:
            _write_json(draft / "config.json", config)
            _write_tokenizer(_text_config(config), spec.family.end_tokens, draft, vision)
            prefix = "model.language_model." if "text_config" in config else "model."
            tensors = list_tensors(spec, prefix)
            if vision:
                _write_json(draft / "preprocessor_config.json", preprocessor)
                tensors += list_encoder_tensors(config)
            index = write_weights(tensors, spec.checkpoint_dtype, draft, seed, shard_bytes)
            _write_json(draft / "model.safetensors.index.json", index)
        draft.replace(folder)
    return folder


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    text: dict[str, Any] = config.get("text_config", config)
    return text


def _complete_config(shape: Mapping[str, Any], layers: int | None, dtype: str | None) -> dict[str, Any]:
    config = {"model_type": "llama", **copy.deepcopy(dict(shape))}
    if not isinstance(text := _text_config(config), dict):
        raise RandomModelError("text_config must be a JSON object")
    text.setdefault("pad_token_id", None)  # Some families' default lies beyond a small vocabulary.
    text |= {key: default for key, default in DEFAULT_TOKEN_IDS.items() if text.get(key) is None}
    stated = [part.pop(key, None) for part in (text, config) for key in ("dtype", "torch_dtype")]
    config["torch_dtype"] = text["torch_dtype"] = dtype or next(filter(None, stated), "bfloat16")
    if layers is not None:
        text["num_hidden_layers"] = layers
        text |= {key: (text[key] * layers)[:layers] for key in _LAYER_PATTERN_KEYS if text.get(key)}

    if config["torch_dtype"] not in DTYPES:
        raise RandomModelError(
            f"torch_dtype is {config['torch_dtype']!r}; this script writes {', '.join(DTYPES)}"
        )
    for key in SIZE_KEYS:
        if not isinstance(text.get(key), int) or text[key] < 1:
            raise RandomModelError(f"{key} must be a positive whole number, not {text.get(key)!r}")
    for key in _PER_LAYER_KEYS:
        if layers and isinstance(text.get(key), list):
            text[key] = list(itertools.islice(itertools.cycle(text[key]), layers))
    for stored in (part["quantization_config"] for part in (text, config) if "quantization_config" in part):
        if not isinstance(stored, dict) or stored.get("quant_method") != "mxfp4":
            raise RandomModelError(
                "the shape has a quantization_config other than mxfp4; leave it out, and use --quantized"
            )
    return config


def _parse(config: dict[str, Any]) -> ModelSpec:
    try:
        return parse_model_spec(config, with_mtp=any(map(_text_config(config).get, _MTP_KEYS)))
    except ValueError as error:
        raise RandomModelError(str(error)) from error


def _quantization_config(method: str, spec: ModelSpec) -> dict[str, Any]:
    """Like most published checkpoints, it leaves the small, sensitive matrices as floats."""
    if method not in QUANTIZATIONS:
        known = ", ".join((*QUANTIZATIONS, *GGUF_QUANTIZATIONS))
        raise RandomModelError(f"quantized is {method!r}; this script writes {known}")
    shard = spec.full_shard
    groups = [spec.outer_weights(shard), *(layer.weights(spec.hidden_size, shard) for layer in spec.layers)]
    linears = (weight for weights in groups for weight in weights.values() if isinstance(weight, Linear))
    floats = {part.module for linear in linears for part in linear.parts if part.sensitive} - {LM_HEAD}
    return {**QUANTIZATIONS[method], **({"modules_to_not_convert": sorted(floats)} if floats else {})}


def _write_tokenizer(
    config: Mapping[str, Any], end_tokens: Sequence[str], folder: Path, vision: Vision | None = None
) -> None:
    """The 256 bytes, then the words " a", " b", ... " aa", ... with the special tokens at the shape's ids.

    The family's first end token has the shape's first `eos_token_id`, and its others have the last free ids.
    """
    size, begin_id, end_ids = config["vocab_size"], config["bos_token_id"], config["eos_token_id"]
    end_ids = end_ids if isinstance(end_ids, list) else [end_ids]
    end_token, *other_tokens = end_tokens or [END_TOKEN]
    special = {
        begin_id: BEGIN_TOKEN,
        **{end_id: f"<|end_{end_id}|>" for end_id in end_ids},
        end_ids[0]: end_token,
    }
    template = CHAT_TEMPLATE
    if vision:
        special[vision.image_token_id], around_images = special_tokens(vision)
        other_tokens += around_images
        template = template.replace("{{ message['content'] }}", _PARTS_TEMPLATE).replace(
            "IMAGE", vision.placeholder
        )
    free_ids = (token_id for token_id in reversed(range(size)) if token_id not in special)
    special |= dict(zip(free_ids, other_tokens, strict=False))
    if not all(isinstance(token_id, int) and 0 <= token_id < size for token_id in special):
        raise RandomModelError(f"bos_token_id and eos_token_id must be ids below vocab_size {size}")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    word_count = size - len(special) - len(alphabet)
    if word_count < 0:
        raise RandomModelError(f"vocab_size must be at least {size - word_count}, to hold every byte")

    spellings = itertools.chain.from_iterable(
        itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1)
    )
    words = ["Ġ" + "".join(letters) for letters in itertools.islice(spellings, word_count)]  # Ġ is a space.
    ordinary = iter([*alphabet, *words])
    vocabulary = {special.get(token_id) or next(ordinary): token_id for token_id in range(size)}

    begin_token = special[begin_id]
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{begin_token} $A", special_tokens=[(begin_token, begin_id)]
    )
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    _write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": begin_token,
            "eos_token": end_token,
            "chat_template": template,
        },
    )
    _write_json(folder / "generation_config.json", {key: config[key] for key in DEFAULT_TOKEN_IDS})


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", help="a name in examples/shapes, a config.json, or its folder")
    parser.add_argument("folder", type=Path, help="where to write; new or empty")
    parser.add_argument("--layers", type=int, help="number of layers (default: the shape's)")
    parser.add_argument("--dtype", choices=DTYPES, help="type of the weights (default: the shape's)")
    parser.add_argument(
        "--quantized",
        choices=(*QUANTIZATIONS, *GGUF_QUANTIZATIONS),
        help="write 4-bit safetensors in this format, or one GGUF file of this type",
    )
    parser.add_argument("--vision", action="store_true", help="write the shape's image encoder too")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        make_random_model(
            options.shape,
            options.folder,
            layers=options.layers,
            dtype=options.dtype,
            quantized=options.quantized,
            with_vision=options.vision,
            seed=options.seed,
        )
    except (RandomModelError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {options.folder}")


if __name__ == "__main__":
    main()
