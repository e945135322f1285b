import pytest
import torch
from safetensors.torch import load_file, save_file

from scripts.random_model import make_random_model
from tests.support.live import logprobs_of, stream
from tests.support.oracle import Oracle

CHECKED_TOKENS = 24


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """Three tiny models that answer differently, and one that passes every check but the warm-up."""
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(["a", "b", "c", "broken"]):
        make_random_model("tiny", folder / name, seed=seed)
    (path,) = (folder / "broken").glob("*.safetensors")
    tensors = load_file(path)
    tensors["model.layers.0.mlp.down_proj.weight"][0, 0] = torch.inf
    save_file(tensors, path)
    return folder


@pytest.fixture(scope="session")
def author(model_dir):
    """Tells which model generated a stream, by comparing its logprobs with those of transformers."""
    expected = {name: Oracle(model_dir / name).greedy([5, 6, 7], CHECKED_TOKENS)[1] for name in "abc"}

    def find(chunks):
        logprobs = logprobs_of(list(chunks))[:CHECKED_TOKENS]
        (name,) = [name for name in expected if logprobs == pytest.approx(expected[name], abs=1e-3)]
        return name

    return find


@pytest.fixture(scope="session")
def ask(author):
    """Sends a request, and returns the name of the model whose weights answered."""
    return lambda daemon, model="any": author(stream(daemon, CHECKED_TOKENS, model))
