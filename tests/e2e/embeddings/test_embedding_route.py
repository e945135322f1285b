import base64
import json
import os
import runpy
import shutil
from urllib.error import HTTPError

import numpy as np
import openai
import psutil
import pytest
import tiktoken
import torch

from tests.support.daemon import checkout_environment, free_port, running_daemon
from tests.support.embeddings import read_model, write_json
from tests.support.families import save_model
from tests.support.serving import virtual_cpus, wait_for

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The keeper trimmed the wick.", "Zürich, 東京 and 🙂", " ", "one two three " * 30]
# Stands in for tiktoken's own plugin, which would download the vocabulary.
PLUGIN = """
def cl100k_base():
    ranks = {bytes([byte]): 255 - byte for byte in range(256)} | {b"th": 256, b"the": 257}
    return {"name": "cl100k_base", "pat_str": r"(?s).[a-z]*", "mergeable_ranks": ranks, "special_tokens": {}}

ENCODING_CONSTRUCTORS = {"cl100k_base": cl100k_base}
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    path = tmp_path_factory.mktemp("site") / "tiktoken_ext/openai_public.py"
    path.parent.mkdir()
    path.write_text(PLUGIN)
    return path


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny_folder, plugin):
    """One language model, which other routes serve under any name, beside the embedding model."""
    config = {
        "model": {"model_name": tiny_folder, "aliases": ["team/tiny"], "max_seq_len": 512, "chunk_size": 64},
        "embeddings": {"embedding_model_name": MINILM},
        "limits": {"max_sequences": 100, "max_request_tokens": 2000},
    }
    search_path = os.pathsep.join([checkout_environment()["PYTHONPATH"], str(plugin.parents[1])])
    environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": search_path}
    with running_daemon(tmp_path_factory.mktemp("embeddings"), config, environment=environment) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def embed(served):
    with served.client() as client:
        yield lambda texts, model="any", **more: client.embeddings.create(model=model, input=texts, **more)


@pytest.fixture(scope="module")
def minilm():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(read_model(MINILM).folder), device="cpu")


def vectors(reply):
    assert [entry.index for entry in reply.data] == list(range(len(reply.data)))
    return np.array([entry.embedding for entry in reply.data])


def pooled_by_transformers(folder, texts, pool=lambda states: states.mean(0)):
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with torch.inference_mode():
        states = [model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0] for text in texts]
    pooled = torch.nn.functional.normalize(torch.stack([pool(each) for each in states]))
    return pytest.approx(pooled.numpy(), abs=1e-5), sum(map(len, states))


def test_vectors_equal_sentence_transformers(embed, minilm):
    texts = [*TEXTS, "", "word " * 250, *(f"text number {count}" for count in range(14))]  # two batches
    reply = embed(texts, "all-MiniLM-L6-v2")
    assert vectors(reply) == pytest.approx(minilm.encode(texts), abs=1e-5)
    tokens = sum(map(len, minilm.tokenizer(texts)["input_ids"]))
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (MINILM[22:], tokens, tokens)


def test_floats_and_base64_are_the_same_numbers(served, minilm):
    (floats,) = served.request("/v1/embeddings", {"input": TEXTS[0]})["data"]
    (packed,) = served.request("/v1/embeddings", {"input": TEXTS[0], "encoding_format": "base64"})["data"]
    assert floats == {"object": "embedding", "index": 0, "embedding": floats["embedding"]}
    assert floats["embedding"] == np.frombuffer(base64.b64decode(packed["embedding"]), "<f4").tolist()
    assert floats["embedding"] == pytest.approx(minilm.encode(TEXTS[0]), abs=1e-5)


def test_dimensions_truncates_and_renormalises(embed, minilm):
    expected = minilm.encode(TEXTS, truncate_dim=32, normalize_embeddings=True)
    assert vectors(embed(TEXTS, dimensions=32)) == pytest.approx(expected, abs=1e-5)


def test_a_long_text_is_cut_as_sentence_transformers_cuts_it_and_marked(embed, minilm):
    texts = ["word " * 254, "word " * 254 + "more", "many words here " * 10_000]
    reply = embed(texts)
    assert vectors(reply) == pytest.approx(minilm.encode(texts), abs=1e-5)
    assert [entry.model_extra for entry in reply.data] == [{}, {"truncated": True}, {"truncated": True}]
    assert reply.usage.prompt_tokens == 3 * 256


@pytest.mark.parametrize("sends_ids", [True, False])
def test_langchain_needs_only_the_url(served, minilm, plugin, tiny_folder, monkeypatch, sends_ids):
    from langchain_openai import OpenAIEmbeddings

    encoding = tiktoken.Encoding(**runpy.run_path(str(plugin))["cl100k_base"]())
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "cl100k_base", encoding)
    options = {"base_url": f"{served.url}/v1", "api_key": served.api_key}
    options |= {} if sends_ids else {"check_embedding_ctx_length": False}
    texts = [*TEXTS, ""]
    found = OpenAIEmbeddings(**options).embed_documents(texts)
    assert np.array(found) == pytest.approx(minilm.encode(texts), abs=1e-5)
    found = OpenAIEmbeddings(model="tiny", **options).embed_query(TEXTS[0])
    assert np.array([found]) == pooled_by_transformers(tiny_folder, TEXTS[:1])[0]


@pytest.mark.parametrize("name", ["tiny", "team/tiny"])
def test_a_language_model_that_is_named_is_pooled(embed, tiny_folder, name):
    expected, tokens = pooled_by_transformers(tiny_folder, TEXTS)
    reply = embed(TEXTS, name)
    assert (vectors(reply), reply.model, reply.usage.prompt_tokens) == (expected, "tiny", tokens)


@pytest.mark.parametrize(
    ("texts", "more", "param", "message"),
    [
        ([], {}, "input", "no list empty"),
        ([[]], {}, "input", "no list empty"),
        ([1.5], {}, "input", "a list of token ids"),
        (None, {}, "input", "input is required"),
        (["a"] * 101, {}, "input", "max_sequences is 100"),
        ([258], {}, "input", r"input\[0\] holds a token id that is not in cl100k_base"),
        ([[1], [-1]], {}, "input", r"input\[1\] holds a token id"),
        ([2**70], {}, "input", "holds a token id"),
        ("a", {"dimensions": 0}, "dimensions", "greater than or equal to 1"),
        ("a", {"dimensions": 385}, "dimensions", "only 384"),
        ("a", {"dimensions": 129, "model": "tiny"}, "dimensions", "only 128"),
        ("a", {"encoding_format": "hex"}, "encoding_format", "'float' or 'base64'"),
        (["a", "\1" * 600], {"model": "tiny"}, "input", r"input\[1\] has 60\d tokens.* 512 tokens"),
        (["\1" * 2**19], {"model": "tiny"}, "input", "has more than"),
        (["\1" * 500] * 5, {"model": "tiny"}, "input", "max_request_tokens"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_input_is_refused_with_its_cause(embed, texts, more, param, message):
    with pytest.raises(openai.BadRequestError) as refusal:
        embed(texts, **more)
    assert refusal.value.param == param
    assert refusal.match(message.replace("'", ".{1,2}"))


def test_a_key_is_needed(served):
    with served.client() as client, pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").embeddings.create(model="any", input="a")


@pytest.mark.slow
def test_a_killed_worker_is_reported_and_restarted_and_dies_with_the_daemon(tmp_path, minilm):
    config = {"embeddings": {"embedding_model_name": MINILM}}
    with running_daemon(tmp_path, config, fork_workers=False) as daemon, daemon.client() as client:

        def worker():
            (found,) = daemon.status()["embedding"]["workers"]
            return psutil.Process(found["pid"])

        worker().kill()
        wait_for(lambda: "was killed" in daemon.log())
        with pytest.raises(OSError, match="503"):
            daemon.request("/health")
        reply = client.embeddings.create(model="any", input=TEXTS)
        assert vectors(reply) == pytest.approx(minilm.encode(TEXTS), abs=1e-5)
        daemon.request("/health")

        frozen = worker()
        frozen.suspend()
        daemon.process.kill()
        wait_for(lambda: not frozen.is_running() or frozen.status() == psutil.STATUS_ZOMBIE, timeout_s=20)


@pytest.mark.slow
def test_split_models_pool_as_their_folders_say_and_what_is_missing_is_named(tmp_path, tiny_folder):
    last = shutil.copytree(tiny_folder, tmp_path / "last")
    write_json(
        last / "1_Pooling/config.json", {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    )
    tokenizer = json.loads((last / "tokenizer.json").read_text())
    end = next(token["content"] for token in tokenizer["added_tokens"] if token["id"] == 2)
    tokenizer["post_processor"]["single"].append({"SpecialToken": {"id": end, "type_id": 0}})
    tokenizer["post_processor"]["special_tokens"][end] = {"id": end, "ids": [2], "tokens": [end]}
    write_json(last / "tokenizer.json", tokenizer)
    config = {
        "hardware": virtual_cpus(1, 1),
        "model": {"max_seq_len": 512, "chunk_size": 64, "cache_size": 1024},
        "models": [
            {"id": "tensor", "model_name": tiny_folder, "tensor_parallel_size": 2},
            {"id": "pipeline", "model_name": tiny_folder, "pipeline_parallel_size": 2},
            {"id": "last", "model_name": last, "gpus": [0]},
        ],
    }
    closed = f"http://127.0.0.1:{free_port()}"
    environment = {"https_proxy": closed, "HTTPS_PROXY": closed, "no_proxy": "", "NO_PROXY": ""}
    environment |= {"TIKTOKEN_CACHE_DIR": str(tmp_path / "empty"), "OMP_NUM_THREADS": "1"}
    with running_daemon(tmp_path, config, environment=environment) as daemon, daemon.client() as client:
        mean, _ = pooled_by_transformers(tiny_folder, TEXTS)
        final, _ = pooled_by_transformers(last, TEXTS, lambda states: states[-1])
        for name, expected in (("tensor", mean), ("pipeline", mean), ("last", final)):
            for _ in range(2):  # the second time, the prefix cache holds the texts
                assert vectors(client.embeddings.create(model=name, input=TEXTS)) == expected

        with pytest.raises(
            openai.InternalServerError, match=r"embedding_model_name.*tensor, pipeline"
        ) as error:
            client.embeddings.create(model="text-embedding-3-small", input="a")
        assert error.value.status_code == 503
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            client.embeddings.create(model="tensor", input=[5, 6])


def test_a_decoder_without_an_lm_head_embeds_but_does_not_generate(tmp_path, tiny_folder):
    save_model(tmp_path / "decoder", "mistral", tokenizer_from=tiny_folder, bare=True)
    config = {"model": {"model_name": tmp_path / "decoder"}, "network": {"api_servers": ["kobold"]}}
    body = {"model": "decoder", "prompt": "a", "messages": [{"role": "user", "content": "a"}], "stream": True}
    with running_daemon(tmp_path, config) as daemon:
        assert len(daemon.request("/v1/embeddings", {"model": "decoder", "input": "a"})["data"]) == 1
        for route in ("/v1/completions", "/v1/chat/completions", "/api/extra/generate/stream"):
            with pytest.raises(HTTPError, match="400") as error:
                daemon.request(route, body)
            assert "has no lm_head" in json.load(error.value)["detail"]
