"""lm-eval scores SmolLM2 through the daemon as it does through transformers."""

import json
from pathlib import Path

import pytest

from tests.support.daemon import running_daemon

pytestmark = pytest.mark.slow

QUESTIONS = [
    json.loads(line) for line in Path(__file__).with_name("questions.jsonl").read_bytes().splitlines()
]
TOLERANCE_NATS = 1e-3


def _evaluate(model):
    """Each choice's log-likelihood, whether each is the greedy continuation, and the task's metrics."""
    import datasets
    import lm_eval
    from lm_eval.api.task import ConfigurableTask

    task = ConfigurableTask(
        config={
            "task": "questions",
            "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(QUESTIONS)},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "question",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
            "num_fewshot": 0,
            "metric_list": [
                {"metric": name, "aggregation": "mean", "higher_is_better": True}
                for name in ("acc", "acc_norm")
            ],
        }
    )
    task.set_fewshot_seed(0)
    report = lm_eval.evaluate(model, {"questions": task}, bootstrap_iters=0, log_samples=True)
    scores = [score for sample in report["samples"]["questions"] for score in sample["filtered_resps"]]
    metrics = {name: report["results"]["questions"][f"{name},none"] for name in ("acc", "acc_norm")}
    return [float(nats) for nats, _ in scores], [bool(is_greedy) for _, is_greedy in scores], metrics


@pytest.fixture(scope="module")
def expected(smol_folder):
    from lm_eval.models.huggingface import HFLM

    return _evaluate(HFLM(pretrained=str(smol_folder), dtype="float32", device="cpu", batch_size=12))


@pytest.fixture(scope="module")
def daemon(smol_folder, tmp_path_factory):
    config = {
        "model": {
            "model_name": smol_folder,
            "id": "smol",
            "dtype": "float32",
            "max_seq_len": 512,
            "cache_size": 4096,
        },
        "hardware": {"virtual_gpus": [{"device": "cpu", "memory_gib": 2}]},
    }
    with running_daemon(tmp_path_factory.mktemp("daemon"), config) as daemon:
        yield daemon


@pytest.mark.parametrize(
    "arguments",
    [{}, {"batch_size": 5, "num_concurrent": 3}, {"batch_size": 8, "tokenized_requests": False}],
    ids=["defaults", "concurrent batches", "batches of text"],
)
def test_a_multiple_choice_task_scores_as_with_transformers(
    daemon, expected, smol_folder, monkeypatch, arguments
):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("OPENAI_API_KEY", daemon.api_key)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    model = LocalCompletionsAPI(
        base_url=f"{daemon.url}/v1/completions",
        model="smol",
        tokenizer=str(smol_folder),
        max_retries=1,
        **arguments,
    )
    likelihoods, greedy, metrics = _evaluate(model)
    expected_likelihoods, expected_greedy, expected_metrics = expected

    assert len(likelihoods) == sum(len(question["choices"]) for question in QUESTIONS)
    assert likelihoods == pytest.approx(expected_likelihoods, abs=TOLERANCE_NATS)
    assert greedy == expected_greedy
    assert metrics == expected_metrics
    # Otherwise a constant would pass for the last two.
    assert set(greedy) == {True, False}
    assert 0 < metrics["acc"] < 1
