"""One daemon with a language model, two embedding models and the real ms-marco reranker under `models:`."""

import shutil

import httpx
import numpy as np
import pytest

from tests.support.daemon import running_daemon
from tests.support.embeddings import make_cross_encoder, make_encoder, read_model, write_json
from tests.support.live import load, pids, save
from tests.support.serving import model_status, wait_for

MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "",
    "Zürich, 東京 and 🙂",
    "The keeper trimmed the wick. " * 200,
]


@pytest.fixture(scope="module")
def config(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("encoders")
    make_encoder(folder / "wide")
    prompts = {"prompts": {"query": "ask ", "document": ""}, "default_prompt_name": None}
    write_json(folder / "wide/config_sentence_transformers.json", prompts)
    make_encoder(folder / "e5-small-v0", hidden_size=32)
    make_encoder(folder / "spare", hidden_size=16)
    make_cross_encoder(folder / "cross")
    write_json(shutil.copytree(tiny_folder, folder / "tiny") / "config_sentence_transformers.json", prompts)
    return {
        "model": {"model_dir": folder, "max_seq_len": 64, "chunk_size": 64},
        "models": [
            {"model_name": "wide", "aliases": ["vectors"], "cache_mode": "Q8"},
            {"model_name": "tiny"},
            {"model_name": "e5-small-v0", "load": "on_demand"},
            {"id": "marco", "model_name": MARCO},
        ],
        "limits": {"max_sequences": 200, "max_request_tokens": 1000},
    }


@pytest.fixture(scope="module")
def served(tmp_path_factory, config):
    with running_daemon(
        tmp_path_factory.mktemp("daemon"), config, environment={"OMP_NUM_THREADS": "1"}
    ) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def http(served):
    headers = {"Authorization": f"Bearer {served.api_key}"}
    with httpx.Client(base_url=served.url, headers=headers, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def marco(served):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(read_model(MARCO).folder), device="cpu")


def rerank(http, route="/v1/rerank", **fields):
    return http.post(route, json={"query": QUERY, "documents": DOCUMENTS[:2], **fields})


def scores(reply):
    return [result["relevance_score"] for result in sorted(reply["results"], key=lambda own: own["index"])]


def embed(http, text="a text", **fields):
    reply = http.post("/v1/embeddings", json={"input": text, **fields}).raise_for_status().json()
    return reply["model"], np.array(reply["data"][0]["embedding"])


@pytest.mark.parametrize(("route", "name"), [("/v1/rerank", MARCO), ("/v2/rerank", "rerank-v3.5")])
def test_scores_equal_sentence_transformers(http, marco, route, name):
    reply = rerank(http, route, model=name, documents=DOCUMENTS).json()
    expected = marco.rank(QUERY, DOCUMENTS)
    assert reply["results"] == [
        {"index": own["corpus_id"], "relevance_score": pytest.approx(own["score"], abs=1e-4)}
        | ({"truncated": True} if own["corpus_id"] == 4 else {})
        for own in expected
    ]
    rows = marco.tokenizer([QUERY] * len(DOCUMENTS), DOCUMENTS, truncation=True)["input_ids"]
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("marco", sum(map(len, rows)))


def test_documents_may_be_objects_and_come_back_on_request(http):
    documents = [DOCUMENTS[0], {"text": DOCUMENTS[1], "id": 7}]
    results = rerank(http, documents=documents, return_documents=True).json()["results"]
    assert [result["document"] for result in results] == [documents[1], {"text": DOCUMENTS[0]}]
    assert [result["index"] for result in rerank(http, top_n=1).json()["results"]] == [1]
    assert len(rerank(http, top_n=10**30).json()["results"]) == 2
    assert rerank(http, documents=[], top_n=0).json()["results"] == []


def test_the_fields_and_tokens_of_a_document_can_be_chosen(http, marco):
    reply = rerank(
        http, documents=[{"body": "b", "title": "a", "n": 1}], rank_fields=["title", "body"]
    ).json()
    assert scores(reply) == pytest.approx(marco.predict([(QUERY, "title: a\nbody: b")]), abs=1e-4)
    reply = rerank(http, documents=[DOCUMENTS[0], "Berlin is big"], max_tokens_per_doc=3).json()
    expected = marco.predict([(QUERY, "Berlin is well"), (QUERY, "Berlin is big")])
    assert scores(reply) == pytest.approx(expected, abs=1e-4)
    assert [result["index"] for result in reply["results"] if "truncated" in result] == [0]


def test_a_query_longer_than_the_model_is_cut_too(http, marco):
    query = "people " * 10_000
    reply = rerank(http, query=query, documents=DOCUMENTS[:1], max_tokens_per_doc=10**30).json()
    assert scores(reply) == pytest.approx(marco.predict([(query, DOCUMENTS[0])]), abs=1e-4)
    assert reply["results"][0]["truncated"]


@pytest.mark.parametrize(
    ("fields", "status", "param", "message"),
    [
        ({"query": None}, 400, "query", "query is required"),
        ({"documents": "a"}, 400, "documents", "a valid list"),
        ({"documents": ["a", 1]}, 400, "documents[1]", "a string or an object"),
        ({"documents": [{"image": "a.png"}]}, 400, "documents[0]", "a string in text"),
        ({"top_n": -1}, 400, "top_n", "greater than or equal to 0"),
        ({"documents": ["a"] * 201}, 400, "documents", "max_sequences is 200"),
        ({"documents": ["a " * 100] * 10}, 400, "documents", "max_request_tokens is 1000"),
        ({"model": "tiny"}, 400, "model", "tiny is a language model"),
        ({"model": "vectors"}, 400, "model", "wide is an embedding model"),
        ({"model": "cross"}, 404, "model", "this server has: marco"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_request_is_refused_with_its_cause(http, fields, status, param, message):
    response = rerank(http, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)
    assert message in response.json()["detail"]


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank"])
def test_a_key_is_needed(http, route):
    assert http.post(route, json={}, headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_a_client_that_leaves_costs_no_further_batch(served, http, config):
    def tokens():
        return model_status(served, "marco")["totals"]["prompt_tokens"]

    assert save(served, config | {"limits": {}}) is None
    before = tokens()
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/rerank", json={"query": "a", "documents": ["inhabitants " * 30] * 2000}, timeout=0.5)
    wait_for(lambda: 'gpuloom_requests_running{model="marco"} 0.0' in http.get("/metrics").text)
    assert rerank(http).status_code == 200
    assert tokens() - before < 30 * 2000
    assert save(served, config) is None


def test_each_request_finds_a_model_of_its_task(served, http):
    assert model_status(served, "e5-small-v0")["state"] == "unloaded"
    names = {
        None: "wide",
        "text-embedding-ada-002": "wide",
        "intfloat/e5-small-v0": "e5-small-v0",
        "tiny": "tiny",
    }
    assert {name: embed(http, model=name)[0] for name in names} == names
    assert len(embed(http, model="e5-small-v0")[1]) == 32
    assert http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).json()["model"] == "tiny"
    for route, name, status, message in [
        ("/v1/completions", "vectors", 400, "wide is an embedding model"),
        ("/v1/completions", "marco", 400, "send it to /v1/rerank"),
        ("/v1/embeddings", "marco", 400, "marco is a reranker"),
        ("/v1/embeddings", "spare", 404, "this server has: wide, e5-small-v0"),
    ]:
        response = http.post(route, json={"model": name, "prompt": "a", "input": "a"})
        assert response.status_code == status and message in response.json()["detail"]


@pytest.mark.parametrize(
    ("name", "query", "document"),
    [("wide", "ask ", ""), ("tiny", "ask ", ""), ("e5-small-v0", "query: ", "passage: ")],
)
def test_a_request_chooses_the_prompt(http, name, query, document):
    for fields, prompt in [
        ({"prompt_name": "query"}, query),
        ({"input_type": "search_query"}, query),
        ({"prompt_name": "document"}, document),
        ({"input_type": "passage"}, document),
        ({"input_type": "clustering"}, ""),
    ]:
        expected = embed(http, f"{prompt}text", model=name)[1]
        assert embed(http, "text", model=name, **fields)[1] == pytest.approx(expected, abs=1e-5)
    refusal = http.post("/v1/embeddings", json={"model": name, "input": "a", "prompt_name": "qeury"})
    assert refusal.status_code == 400 and "has only: query, document" in refusal.text


def test_a_key_is_charged_the_tokens_that_the_replies_report(served, http):
    before = served.status()["usage"]["key-1"]
    replies = [
        http.post("/v1/embeddings", json={"input": ["one", "two"], "model": name})
        for name in ("tiny", "wide")
    ]
    tokens = sum(reply.json()["usage"]["prompt_tokens"] for reply in (*replies, rerank(http)))
    after = served.status()["usage"]["key-1"]
    assert {name: after[name] - before[name] for name in after} == {
        "requests": 3,
        "prompt_tokens": tokens,
        "completion_tokens": 0,
    }


def test_they_are_shown_like_any_model(served, http):
    status = served.status()
    tasks = {"wide": "embed", "tiny": "generate", "e5-small-v0": "embed", "marco": "rerank"}
    assert ({model["id"]: model["task"] for model in status["models"]}, status["embedding"]) == (tasks, None)
    assert status["config"]["warnings"] == ["cache_mode is ignored for wide, which is an embedding model."]
    assert "cache_mode is ignored for wide" in served.log()
    marco = model_status(served, "marco")
    assert (marco["max_seq_len"], marco["workers"][0]["planned_bytes"]) == (
        512,
        marco["plan"]["planned_bytes"],
    )
    listed = [card["id"] for card in http.get("/v1/models").json()["data"]]
    assert listed == ["tiny", "wide", "vectors", "e5-small-v0", "marco"]
    assert 'gpuloom_model_state{model="marco",state="ready"} 1.0' in http.get("/metrics").text
    with pytest.raises(OSError, match="400"):
        served.request("/v1/template/unload", {"model_name": "marco"})


def test_a_load_replaces_only_models_of_its_task(served, http):
    before = pids(served)
    plan = served.request("/v1/model/plan", {"model_name": "cross", "chunk_size": 8})
    assert {model["id"] for model in plan["models"]} & {"cross", "marco", "tiny"} == {"cross", "tiny"}
    assert plan["warnings"] == ["chunk_size is ignored for cross, which is a reranker."]
    assert load(served, "cross") is None
    reply = rerank(http).json()
    assert reply["model"] == "cross" and all(0 < score < 1 for score in scores(reply))
    assert "marco is unloaded" in rerank(http, model="marco").json()["detail"]
    assert all(pids(served)[name] == before[name] for name in ("tiny", "wide"))
    served.request("/v1/model/unload", {"model_name": "cross"})
    assert rerank(http).json()["error"]["code"] == "no_reranker"


def test_a_cross_encoder_in_the_embeddings_section_reranks_and_gives_no_vectors(served, http, config):
    section = {"embedding_model_dir": config["model"]["model_dir"], "embedding_model_name": "cross"}
    assert save(served, {"embeddings": section}) is None
    assert (rerank(http).json()["model"], served.status()["embedding"]["task"]) == ("cross", "rerank")
    for name, status in (("cross", 400), ("any", 503)):
        response = http.post("/v1/embeddings", json={"model": name, "input": "a"})
        assert response.status_code == status and "cross is a reranker" in response.text
