import pytest

from scripts.random_model import make_random_model


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        make_random_model("tiny", folder / name, seed=seed)
    return folder
