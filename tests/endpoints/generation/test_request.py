import pytest

from endpoints.generation.request import use_callers_names
from endpoints.http.errors import ApiError

NAMES = {"max_tokens": "max_output_tokens", "messages": "input", "messages[2]": "input[3]"}


@pytest.mark.parametrize(
    ("param", "message", "renamed_param", "renamed_message"),
    [
        ("messages[2].content", "messages[2].content is 1.", "input[3].content", "input[3].content is 1."),
        ("messages[21]", "messages[21] is required.", "input[21]", "input[21] is required."),
        ("messages", "messages has too many messages.", "input", "input has too many messages."),
        (
            "max_tokens",
            "max_tokens is 9: limits.max_tokens is 8.",
            "max_output_tokens",
            "max_output_tokens is 9: limits.max_tokens is 8.",
        ),
        ("min_tokens", "It's more than max_tokens.", "min_tokens", "It's more than max_output_tokens."),
        (None, "stop is ['max_tokens'].", None, "stop is ['max_tokens']."),
    ],
)
def test_an_error_names_the_callers_fields(param, message, renamed_param, renamed_message):
    error = ApiError(message, param=param)
    use_callers_names(error, NAMES)
    assert (error.param, str(error)) == (renamed_param, renamed_message)
