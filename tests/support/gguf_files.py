"""Writes a very small Llama as GGUF, with the `gguf` package, for tests of finding and refusing files."""

import gguf
import numpy as np
from tokenizers import pre_tokenizers

HIDDEN, LAYERS = 64, 2
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}"
_SPECIAL = ["<s>", "</s>", "<|im_end|>", "<|endoftext|>", "<stop>"]


def write_gguf(path, kind="F32", metadata=None, tensors=None, num_tokens=300, tensors_per_part=0):
    """`metadata` and `tensors` replace the usual entries, and None removes one. Returns the first file."""
    tokens = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "[PAD]"]
    types = [3] * len(_SPECIAL) + [1] * 257 + [5]
    tokens += [f"word{index}" for index in range(num_tokens - len(tokens))]
    keys = {
        "llama.block_count": LAYERS,
        "llama.context_length": 131072,
        "llama.embedding_length": HIDDEN,
        "llama.feed_forward_length": HIDDEN,
        "llama.attention.head_count": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types + [1] * (num_tokens - len(types)),
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    } | (metadata or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(
        path, keys.pop("general.architecture", "llama"), split_max_tensors=tensors_per_part
    )
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    random, matrix_type = np.random.default_rng(0), gguf.GGMLQuantizationType[kind]

    def matrix(rows):
        return gguf.quantize(random.normal(0, 0.2, (rows, HIDDEN)).astype("f"), matrix_type), matrix_type

    norm = np.ones(HIDDEN, "f"), None
    stored = {"token_embd.weight": matrix(num_tokens), "output_norm.weight": norm}
    for layer in range(LAYERS):
        stored |= {f"blk.{layer}.{name}_norm.weight": norm for name in ("attn", "ffn")}
        names = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
        stored |= {f"blk.{layer}.{name}.weight": matrix(HIDDEN) for name in names}
    for name, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    finish(writer)
    return writer.format_shard_names(path)[0]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
