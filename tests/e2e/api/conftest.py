import json
import shutil
import warnings
from importlib.metadata import distribution

import httpx
import pytest

from tests.support.daemon import running_daemon


def make_sentencepiece_model(folder):
    """Random weights behind Mistral's real tokenizer.model, with a vocabulary padded past the tokenizer's."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32064,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=65536,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    source = distribution("mistral_common").locate_file("mistral_common/data/tokenizer.model.v1")
    shutil.copy(source, folder / "tokenizer.model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7], "top_k": 1}))
    return folder


@pytest.fixture(scope="session")
def daemon(smol_folder, tmp_path_factory):
    """Serves `smol`, with real weights, and two random SentencePiece models: `bare` has no chat template."""
    folder = tmp_path_factory.mktemp("endpoints")
    random_model = str(make_sentencepiece_model(folder / "random"))
    (folder / "templates").mkdir()
    (folder / "templates/tagged.jinja").write_text(
        "{% set stop_strings = [' world'] %}{{ bos_token }}{{ tag }} {{ mood }} {{ reasoning_effort }} "
        "{% for m in messages %}{{ m.role }}/{{ m.name }}: {{ m.content }} {% endfor %}"
    )
    config = {
        "network": {"sse_ping_interval": 1, "api_servers": ["OAI", "Kobold"]},
        "logging": {"log_prompt": True, "log_generation_params": True, "log_requests": True},
        "model": {"dtype": "float32", "max_seq_len": 512},
        "models": [
            {"id": "smol", "aliases": ["team/chat"], "model_name": smol_folder, "cache_size": 4096},
            # One request fills it for minutes, unless it is cancelled.
            {"id": "bare", "model_name": random_model, "max_seq_len": 65536, "max_batch_size": 1},
            {
                "id": "tagged",
                "model_name": random_model,
                "prompt_template": "tagged",
                "template_vars_default": {"tag": "default-tag", "mood": "default-mood"},
                "template_vars_force": {"tag": "forced-tag"},
            },
        ],
    }
    # With a thread per core, the workers and this process would spend their time waiting for one another.
    with running_daemon(folder, config, environment={"OMP_NUM_THREADS": "1"}) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def client(daemon):
    with daemon.client() as client:
        yield client


@pytest.fixture(scope="session")
def http(daemon):
    """A raw client, for what the official client would not send or would not show."""
    headers = {"Authorization": f"Bearer {daemon.api_key}"}
    with httpx.Client(base_url=daemon.url, headers=headers, timeout=120, trust_env=False) as http:
        yield http


@pytest.fixture(scope="session")
def complete(client):
    def complete(
        prompt="1, 2, 3, 4,", *, model="smol", temperature=0, max_tokens=8, extra=None, **parameters
    ):
        parameters |= {"model": model, "temperature": temperature, "max_tokens": max_tokens}
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI's, of this route
            return client.completions.create(prompt=prompt, extra_body=extra, **parameters)

    return complete


@pytest.fixture(scope="session")
def chat(client):
    def chat(
        messages="What is the capital of France?", *, model="smol", temperature=0, extra=None, **parameters
    ):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return client.chat.completions.create(
            model=model, messages=messages, temperature=temperature, extra_body=extra, **parameters
        )

    return chat


@pytest.fixture(scope="session")
def smol_tokenizer(smol_folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smol_folder)
