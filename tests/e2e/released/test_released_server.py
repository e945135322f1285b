"""Released routes, fields, metrics and stored files keep working. See tests/released/__init__.py."""

import pytest

from tests.released.facts import RELEASES, assert_still_true
from tests.released.server import OBSERVERS, running_server


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def server(request, tmp_path_factory, tiny_folder):
    with running_server(request.param, tmp_path_factory.mktemp("released"), tiny_folder) as server:
        yield server


@pytest.mark.parametrize("record", OBSERVERS)
def test_the_record_is_still_true(server, record):
    assert_still_true(server.release / f"{record}.yml", OBSERVERS[record](server))
