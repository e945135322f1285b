import pytest
import yaml

from tests.support.daemon import CHECKOUT


@pytest.fixture
def manifests():
    """By kind."""
    files = sorted((CHECKOUT / "deploy/kubernetes").iterdir())
    documents = [document for file in files for document in yaml.safe_load_all(file.read_text())]
    by_kind = {document["kind"]: document for document in documents}
    assert len(by_kind) == len(documents)
    return by_kind


@pytest.fixture
def pod(manifests):
    return manifests["Deployment"]["spec"]["template"]["spec"]


@pytest.fixture
def container(pod):
    (only,) = pod["containers"]
    return only


@pytest.fixture
def image():
    """The Dockerfile's last instruction of each kind."""
    lines = (CHECKOUT / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return dict(line.split(maxsplit=1) for line in lines if line[:1].isupper())
