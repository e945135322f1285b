"""Limits that are checked on a request's decoded JSON."""

import pytest

from endpoints.generation.validation import check_limits
from endpoints.http.errors import ApiError
from loaders.settings.limits import LimitSettings


@pytest.mark.parametrize(
    ("limit", "within", "over"),
    [
        ({"max_biased_tokens": 2}, {"allowed_tokens": [1, 2]}, {"allowed_token_ids": "1,2,3"}),
        ({"max_stops": 1}, {"dry_sequence_breakers": '[",,"]'}, {"dry_sequence_breakers": '"a", "b"'}),
        ({"max_stop_characters": 1}, {"dry_sequence_breakers": '["\\n"]'}, {"dry_sequence_breakers": ["ab"]}),
        ({"max_request_tokens": 4}, {"allowed_tokens": [1, 2], "n": 2}, {"allowed_tokens": [1, 2], "n": 3}),
    ],
)
def test_the_lists_count_toward_the_limits(limit, within, over):
    check_limits(within | {"dry_multiplier": 1}, LimitSettings(**limit))
    with pytest.raises(ApiError, match=next(iter(limit))):
        check_limits(over | {"dry_multiplier": 1}, LimitSettings(**limit))
