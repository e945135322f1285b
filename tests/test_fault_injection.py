import pytest

from tests.support.fault_site import sitecustomize
from tests.support.serving import with_faults


def test_every_fault_has_its_target():
    assert "holdable" in with_faults(**dict.fromkeys(sitecustomize.PATCHES, True))["FAULTS"]


@pytest.mark.parametrize(
    ("module", "name", "error"),
    [("backends.gone", "Engine", ModuleNotFoundError), ("backends.errors", "Engine.gone", AttributeError)],
)
def test_a_target_that_has_moved_fails_the_test(monkeypatch, module, name, error):
    monkeypatch.setitem(sitecustomize.PATCHES, "holdable", [(module, name, sitecustomize.holdable)])
    with pytest.raises(error):
        with_faults(holdable=True)


def test_a_worker_entry_point_that_has_moved_fails_the_test(monkeypatch):
    monkeypatch.setattr(sitecustomize, "WORKER_MODULE", "backends.gone")
    with pytest.raises(ModuleNotFoundError):
        with_faults(holdable=True)
