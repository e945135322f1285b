import shutil
from functools import partial

import pytest

from scripts.random_model import make_random_model
from tests.daemon.reconciler.rig import Rig


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        make_random_model("tiny", folder / name, seed=seed)
    return folder


@pytest.fixture
def make_rig(tmp_path, model_dir, monkeypatch):
    """The rig has a model_dir of its own, with links to the three models and to one named `broken`."""
    (folder := tmp_path / "models").mkdir()
    for name in "abc":
        (folder / name).symlink_to(model_dir / name)
    shutil.copytree(model_dir / "a", folder / "broken")
    return partial(Rig, tmp_path, folder, monkeypatch)
