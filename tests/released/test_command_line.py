"""Released commands, scripts, flags, config keys and config files keep working."""

import pytest

from tests.released.command_line import OBSERVERS
from tests.released.facts import RELEASES, assert_still_true, write_record


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
@pytest.mark.parametrize("record", OBSERVERS)
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_record_is_still_true(release, record, tmp_path):
    assert_still_true(release / f"{record}.yml", OBSERVERS[record](release, tmp_path))


def test_an_addition_passes_and_a_removal_fails(tmp_path):
    assert RELEASES
    old, new = ("gpuloom plan", "flags", "--json"), ("gpuloom plan", "flags", "--yaml")
    write_record(tmp_path / "record.yml", [old])
    assert_still_true(tmp_path / "record.yml", [old, new])
    with pytest.raises(AssertionError, match=r"gpuloom plan \| flags \| --json"):
        assert_still_true(tmp_path / "record.yml", [new])
