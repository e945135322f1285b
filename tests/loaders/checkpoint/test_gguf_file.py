"""What a GGUF file says, and how a damaged or foreign one is refused."""

import random
import struct

import gguf
import numpy as np
import pytest

from loaders.checkpoint.gguf_file import open_gguf
from loaders.checkpoint.gguf_header import parse_header
from loaders.errors import GpuloomError, ModelFolderError
from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.tokenization.model_text import load_model_text
from tests.support.gguf_files import CHAT_TEMPLATE, HIDDEN, write_gguf

TYPES = gguf.GGMLQuantizationType


def load_all(path, **settings):
    open_source(path).find_checkpoint(open_source(path).read_spec())
    return load_model_text(open_source(path), ModelSettings(model_name="m", **settings), path.parent)


def test_the_header_reads_as_in_the_gguf_package(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "Q8_0")
    model, theirs = open_gguf(path), gguf.GGUFReader(path)
    assert {name: entry for name, (_, entry) in model.tensors.items()} == {
        own.name: (own.tensor_type.name, tuple(own.shape[::-1]), own.data_offset) for own in theirs.tensors
    }
    assert model.read_array("tokenizer.ggml.tokens", str) == theirs.fields["tokenizer.ggml.tokens"].contents()


@pytest.mark.parametrize("ggml_type", TYPES, ids=lambda own: own.name)
def test_each_type_is_read_or_refused_by_tensor_and_type(tmp_path, ggml_type):
    data = np.zeros((1, gguf.GGML_QUANT_SIZES[ggml_type][1]), np.uint8)
    path = write_gguf(tmp_path / "m.gguf", tensors={"extra.weight": (data, ggml_type)})
    try:
        assert open_gguf(path).tensors["extra.weight"][1].type_name == ggml_type.name
    except ModelFolderError as error:
        assert f"'extra.weight' has the type {ggml_type.name}, which" in str(error)


def test_templates_end_tokens_and_sampling_defaults_come_from_the_metadata(tmp_path):
    metadata = {"tokenizer.chat_template.tool_use": "tools", "tokenizer.ggml.eot_token_id": 4}
    metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.mirostat": 0}
    text = load_all(write_gguf(tmp_path / "sha256-0123", metadata=metadata))
    assert (text.template.source, text.tool_template.source) == (CHAT_TEMPLATE, "tools")
    assert text.eos_token_ids == {1, 2, 3, 4}
    assert (text.sampling_defaults.temperature, text.sampling_defaults.top_k) == (0.6, 20)
    assert text.tokenizer.encode("ab<|im_end|>") == [0, 261, 2]
    assert 2 not in text.tokenizer.encode("<|im_end|>", read_special=False)
    assert text.tokenizer.piece(262) == b""


def test_ollamas_unset_values_are_dropped_and_its_llama_3_gets_a_pre_tokenizer(tmp_path):
    metadata = {"llama.rope.scaling.beta_fast": 0.0, "llama.rope.scaling.yarn_truncate": False}
    metadata |= {"tokenizer.ggml.pre": "default", "tokenizer.chat_template": "<|start_header_id|>"}
    read = open_gguf(write_gguf(tmp_path / "blob", metadata=metadata)).metadata
    assert [key for key in read if ".rope." in key] == ["llama.rope.scaling.yarn_truncate"]
    assert read["tokenizer.ggml.pre"] == "llama-bpe"


def test_a_file_that_is_cut_anywhere_is_refused_by_name(tmp_path):
    content = write_gguf(tmp_path / "whole.gguf").read_bytes()
    for size in (*range(0, 200, 7), *range(200, len(content), 1999), len(content) - 1):
        (path := tmp_path / f"cut-{size}.gguf").write_bytes(content[:size])
        with pytest.raises(ModelFolderError, match=rf"cut-{size}\.gguf is cut short: it has {size:,} bytes"):
            open_source(path).read_spec()


@pytest.mark.parametrize(
    ("after", "skipped", "value", "reason"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "of GGUF version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "claims [0-9,]+ tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**60), "claims [0-9,]+ keys"),
        (b"GGUF", 20, struct.pack("<Q", 2**40), "header claims more than 256 MiB"),
        (b"ggml.tokens", 4, struct.pack("<I", 9), "unknown type 9"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**40), "claims [0-9,]+ items in 'tokenizer.ggml.tokens'"),
        (b"ggml.tokens", 16, struct.pack("<Q", 2**64 - 1), "header claims more than 256 MiB"),
        (b"token_embd.weight", 0, struct.pack("<I", 2**31), "claims [0-9,]+ dimensions"),
        (b"token_embd.weight", 4, struct.pack("<QQ", 2**62, 2**62), "cut short.*'token_embd.weight'"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "the type number 999"),
        (b"output_norm.weight", 16, struct.pack("<Q", 32), "overlaps"),
        (b"block_count", 4, struct.pack("<I", 2**30), "block_count"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_absurd_header_is_refused_by_name(tmp_path, after, skipped, value, reason):
    content = bytearray(write_gguf(tmp_path / "whole.gguf").read_bytes())
    start = content.index(after) + len(after) + skipped
    content[start : start + len(value)] = value
    (path := tmp_path / "absurd.gguf").write_bytes(content)
    with pytest.raises(ModelFolderError, match=rf"absurd\.gguf.*{reason}"):
        open_source(path).read_spec()


def test_a_damaged_header_loads_or_is_refused_but_never_crashes(tmp_path):
    whole, generator, refused = write_gguf(tmp_path / "whole.gguf", "Q8_0").read_bytes(), random.Random(0), 0
    tokens, rest = whole.index(b"ggml.tokens"), whole.index(b"ggml.merges")
    positions = [*range(tokens + 100), *range(rest, whole.index(b"blk.1.attn_norm"))]
    for attempt in range(300):
        content = bytearray(whole)
        content[generator.choice(positions)] = generator.choice([0, 1, 8, 9, 127, 255])
        (path := tmp_path / f"{attempt}.gguf").write_bytes(content)
        try:
            load_all(path)
        except GpuloomError:
            refused += 1
    assert 100 < refused < 300


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "architecture 'mamba'.*it runs: .*command-r"),
        ({"metadata": {"general.architecture": "clip"}}, "is an image encoder"),
        (
            {
                "metadata": {"general.architecture": "gptoss"},
                "tensors": {"blk.0.ffn_gate_up_exps.weight": (np.ones(1, "f"), None)},
            },
            "early version of Ollama",
        ),
        ({"metadata": {"llama.attention.layer_norm_rms_epsilon": None}}, "lacks attention.layer_norm"),
        ({"metadata": {"general.type": "adapter"}}, "is a LoRA adapter"),
        ({"metadata": {"llama.pooling_type": 3}}, "is an embedding model"),
        ({"metadata": {"llama.context_length": None}}, "context_length"),
        ({"metadata": {"llama.feed_forward_length": 96}}, r"ffn_gate.weight is \[64, 64\].*\[96, 64\]"),
        ({"metadata": {"tokenizer.ggml.model": "rwkv"}}, "tokenizer 'rwkv'"),
        ({"metadata": {"tokenizer.ggml.pre": "viking"}}, "pre-tokenizer 'viking'"),
        ({"metadata": {"tokenizer.ggml.pre": None}}, "names no pre-tokenizer"),
        ({"metadata": {"tokenizer.ggml.token_type": [1]}}, "one type"),
        ({"tensors": {"blk.1.attn_v.weight": None}}, "lacks the tensor blk.1.attn_v.weight"),
        ({"tensors": {"blk.0.ffn_up.scale": (np.ones(1, "f"), None)}}, "holds 'blk.0.ffn_up.scale'"),
        ({"tensors": {"rope_freqs.weight": (np.ones(3, "f"), None)}}, "must have 16 positive numbers"),
        (
            {
                "tensors": {
                    "output_norm.weight": (gguf.quantize(np.ones(HIDDEN, "f"), TYPES.Q8_0), TYPES.Q8_0)
                }
            },
            "only matrices may be quantized",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_gpuloom_would_compute_wrongly_is_refused_by_name(tmp_path, changes, reason):
    with pytest.raises(ModelFolderError, match=rf"odd\.gguf.*{reason}"):
        load_all(write_gguf(tmp_path / "odd.gguf", **changes))


def test_an_error_quotes_only_the_start_of_a_long_value(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", metadata={"llama.rope.scaling.type": "\x1b" + "x" * 5000})
    with pytest.raises(ModelFolderError) as refusal:
        open_source(path).read_spec()
    assert len(str(refusal.value)) < 1000 and str(refusal.value).isprintable()


def test_a_split_set_needs_all_of_its_own_parts(tmp_path):
    first = write_gguf(tmp_path / "m.gguf", tensors_per_part=8)
    _, second, third = sorted(tmp_path.iterdir())
    checkpoint = open_source(third).find_checkpoint(open_source(second).read_spec())
    assert {tensor.values.path for tensor in checkpoint.values()} == set(map(str, (first, second, third)))

    (alone := tmp_path / "renamed.gguf").write_bytes(first.read_bytes())
    with pytest.raises(ModelFolderError, match=r"renamed\.gguf says .* Keep all parts in one folder"):
        open_source(alone).read_spec()
    third.write_bytes(second.read_bytes())
    with pytest.raises(ModelFolderError, match=r"m-00003-of-00003\.gguf says"):
        open_source(first).read_spec()
    second.unlink()
    with pytest.raises(ModelFolderError, match=r"m-00002-of-00003\.gguf.*download all of them"):
        open_source(first).read_spec()


def test_a_known_vocabulary_is_not_read_again_unless_it_differs(tmp_path):
    known, sizes = {}, []

    def parse(name, **changes):
        content = (path := write_gguf(tmp_path / name, "Q4_0", num_tokens=60_000, **changes)).read_bytes()
        sizes.clear()

        def read(offset, size):
            sizes.append(size)
            return content[offset : offset + size]

        assert parse_header(name, read, len(content), known) == open_gguf(path).parts[0].header
        return sum(sizes)

    in_full = parse("first")
    assert parse("same", metadata={"llama.block_count": "a longer value"}) < in_full / 2
    assert (
        parse("other", metadata={"tokenizer.ggml.tokens": [f"{index:12}" for index in range(60_000)]})
        > in_full
    )
