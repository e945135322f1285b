import pytest

from daemon.cli.console.address import ServerAddress, find_server
from loaders.errors import GpuloomError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yml").write_text("network: {host: 0.0.0.0, port: 6001}")
    (tmp_path / "api_tokens.yml").write_text("api_key: from-file\nadmin_key: admin")
    return tmp_path


@pytest.mark.parametrize(
    ("url", "api_key", "expected"),
    [
        (None, None, ServerAddress("http://127.0.0.1:6001/v1", "from-file")),
        (None, "given\n", ServerAddress("http://127.0.0.1:6001/v1", "given")),
        ("localhost:7000", None, ServerAddress("http://localhost:7000/v1", "from-file")),
        ("http://[::1]:7000/v1/", None, ServerAddress("http://[::1]:7000/v1", "from-file")),
        ("https://example.invalid/openai/v2", None, ServerAddress("https://example.invalid/openai/v2", None)),
        (
            "http://127.0.0.1.example.invalid",
            None,
            ServerAddress("http://127.0.0.1.example.invalid/v1", None),
        ),
    ],
)
def test_the_config_fills_in_what_is_not_given(folder, url, api_key, expected):
    assert find_server(None, url, api_key) == expected


@pytest.mark.parametrize(("others", "expected"), [("", "admin"), (", bo: open", "open")])
def test_a_key_with_limits_is_passed_over(folder, others, expected):
    limited = "ann: {key: limited, max_concurrent_requests: 1}"
    (folder / "api_tokens.yml").write_text(f"api_key: {{{limited}{others}}}\nadmin_key: admin")
    assert find_server(None, None, None).api_key == expected
    assert find_server(None, None, None, admin=True).api_key == "admin"


@pytest.mark.parametrize(
    ("text", "expected"), [('api_key: [one\nadmin_key: "admin"  # mine', "admin"), ("admin_kye: admin", None)]
)
def test_a_typo_in_the_keys_file_is_shown_and_leaves_the_admin_key(folder, capsys, text, expected):
    (folder / "api_tokens.yml").write_text(text)
    assert find_server(None, None, None, admin=True).api_key == expected
    assert "api_tokens.yml, line " in capsys.readouterr().err


def test_no_keys_file_is_created(folder):
    (folder / "api_tokens.yml").unlink()
    (folder / "config.yml").write_text("network: {host: '::'}")
    assert find_server(None, None, None) == ServerAddress("http://[::1]:5000/v1", None)
    assert not (folder / "api_tokens.yml").exists()


@pytest.mark.parametrize(
    ("url", "api_key", "message"),
    [
        ("ftp://localhost", None, "not an HTTP address"),
        ("", None, "not an HTTP address"),
        ("localhost:port", None, "not a URL"),
        ("http://me:secret@localhost", None, "takes no user"),
        (None, "two words", "holds a space"),
    ],
)
def test_bad_input_is_named(folder, url, api_key, message):
    with pytest.raises(GpuloomError, match=message):
        find_server(None, url, api_key)


def test_a_config_that_would_not_be_used_is_refused(folder):
    with pytest.raises(GpuloomError, match="--config would not be used"):
        find_server(folder / "config.yml", "localhost:7000", "given")


@pytest.mark.parametrize(
    ("typo", "shown"), [("model: {max_seq_length: 1}", "did you mean max_seq_len?"), ("model: [", "line 2")]
)
def test_a_typo_elsewhere_in_the_config_is_shown_and_passed_over(folder, capsys, typo, shown):
    (folder / "config.yml").write_text(f"network: {{port: 6001}}\n{typo}")
    assert find_server(None, None, None) == ServerAddress("http://127.0.0.1:6001/v1", "from-file")
    assert shown in capsys.readouterr().err


def test_a_broken_config_says_how_to_reach_the_daemon_without_it(folder):
    """The daemon goes on with its last good config, and that is when its status is wanted."""
    (folder / "config.yml").write_text("network: {port: many}")
    with pytest.raises(GpuloomError, match=r"(?s)network\.port.*--url and --api-key"):
        find_server(None, None, None)
    assert find_server(None, "localhost:7000", None) == ServerAddress("http://localhost:7000/v1", "from-file")
    assert find_server(None, "localhost:7000", "given") == ServerAddress("http://localhost:7000/v1", "given")
