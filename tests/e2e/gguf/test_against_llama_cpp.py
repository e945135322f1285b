"""SmolLM2-135M, converted and quantized by llama.cpp, and the vocabularies that its source holds."""

import pytest
from transformers import AutoTokenizer

from loaders.settings.model import ModelSettings
from loaders.sources.model_source import open_source
from loaders.tokenization.model_text import load_model_text
from scripts.compare_gguf import SETTINGS, compare
from tests.support import llama_cpp
from tests.support.daemon import running_daemon

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def parts(tmp_path_factory, smol_folder):
    """A split set whose first part holds only the metadata."""
    root = tmp_path_factory.mktemp("smol")
    llama_cpp.convert((smol_folder, root / "floats.gguf", "--outtype=f16"))
    packed = llama_cpp.quantize(root / "floats.gguf", root / "packed.gguf", "Q4_K_M")
    (root / "parts").mkdir()
    flags = "--split-max-tensors", 150, "--no-tensor-first-split"
    llama_cpp.run(llama_cpp.find("llama-gguf-split"), *flags, packed, root / "parts/smol-Q4_K_M")
    return sorted((root / "parts").iterdir())


@pytest.fixture(scope="module")
def daemon(parts):
    model = SETTINGS | {"model_name": f"{parts[0].parent}:Q4_K_M"}
    with running_daemon(parts[0].parents[1] / "daemon", {"model": model}) as daemon:
        yield daemon


def test_token_ids_and_perplexity_equal_llama_cpps(daemon, parts):
    result = compare(daemon, parts[0], num_windows=1)
    assert len(parts) == 3 and result.same_ids
    assert result.ours == pytest.approx(result.theirs, rel=0.01)


def test_it_chats_with_its_own_template_and_end_token(daemon, smol_folder):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    body = {"model": "parts:Q4_K_M", "messages": messages, "temperature": 0, "max_tokens": 12}
    answer = daemon.request("/v1/chat/completions", body)
    prompt = AutoTokenizer.from_pretrained(smol_folder).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert answer["usage"]["prompt_tokens"] == len(prompt["input_ids"])
    (choice,) = answer["choices"]
    assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"
    # The worker builds its own tokenizer for a grammar.
    answer = daemon.request("/v1/chat/completions", body | {"regex_pattern": "Lyon|Nice"})
    assert answer["choices"][0]["message"]["content"] in ("Lyon", "Nice")


def load_tokenizer(path):
    return load_model_text(open_source(path), ModelSettings(model_name="m"), path.parent).tokenizer


@pytest.mark.parametrize(
    "name",
    ["llama-spm", "phi-3", "gemma-4", "llama-bpe", "qwen35", "deepseek-coder", "gpt-2"],
)
def test_a_real_vocabulary_gives_llama_cpps_ids(name):
    path = llama_cpp.source_folder() / f"models/ggml-vocab-{name}.gguf"
    tokenizer = load_tokenizer(path)
    assert tokenizer.encode(llama_cpp.MIXED_TEXT) == llama_cpp.tokenize(path, llama_cpp.MIXED_TEXT)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts[: len(lines)], lines, strict=True):
        assert (ids := tokenizer.encode_raw(text)) == list(map(int, line.split()))
        prefix = " " * (tokenizer.adds_prefix_space and bool(text))
        assert b"".join(map(tokenizer.piece, ids)).decode() == prefix + text


@pytest.mark.parametrize("name", [b"tekken", b"gpt-4o", b"minimax-m2", b"chatglm-bpe", b"deepseek-v3"])
def test_a_pre_tokenizer_splits_as_llama_cpps(tmp_path, name):
    """The source has no vocabulary with these. A file without tensors has no offsets to correct."""
    content = (llama_cpp.source_folder() / "models/ggml-vocab-llama-bpe.gguf").read_bytes()
    old, new = (b"ggml.pre\x08\0\0\0" + len(own).to_bytes(8, "little") + own for own in (b"llama-bpe", name))
    assert old in content
    (path := tmp_path / "vocabulary.gguf").write_bytes(content.replace(old, new) + bytes(32))
    assert load_tokenizer(path).encode(llama_cpp.MIXED_TEXT) == llama_cpp.tokenize(path, llama_cpp.MIXED_TEXT)
