import stat

import pytest

from endpoints.http.keys import Keys, KeysFileError, load_or_create_keys, read_keys


def test_keys_are_made_once_and_kept_private(tmp_path):
    path = tmp_path / "keys/api_tokens.yml"
    keys, created = load_or_create_keys(path)
    assert created
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert load_or_create_keys(path) == (keys, False)
    assert [len(key) for key in {*keys.api_keys, keys.admin_key}] == [32, 32]
    assert keys.admin_key not in repr(keys)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_keys_read_as_they_were_typed(tmp_path, encoding):
    path = tmp_path / "api_tokens.yml"
    path.write_text(
        "# ours\napi_key: [0123, 'b c ', 1e5]\nadmin_key: yes\n", encoding=encoding, newline="\r\n"
    )
    assert load_or_create_keys(path) == (Keys(("0123", "b c", "1e5"), "yes"), False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no admin_key"),
        ("api_key: SECRET", "no admin_key"),
        ("api_key: SECRET\nadmin_key:", "line 2: admin_key must be a string"),
        ("api_key: SECRET\nadmin_key: null", "line 2: admin_key must be a string"),
        ("api_key: ''\nadmin_key: SECRET", "line 1: api_key must be a string"),
        ("api_key: a\nadmin_key: [SECRET]", "line 2: admin_key must be a string"),
        ("api_key: a\napi_key: SECRET\nadmin_key: b", "line 2: .* once each"),
        pytest.param("api_key: " + "[" * 5000, "limit of 32 levels", id="deep"),
        ("SECRET: a", "line 1: only api_key and admin_key"),
        ("api_key: a\nadmin_key: SECRET: x", "line 2: this is not valid YAML"),
    ],
)
def test_a_bad_file_is_named_kept_and_never_quoted(tmp_path, content, message):
    path = tmp_path / "api_tokens.yml"
    path.write_text(content)
    with pytest.raises(KeysFileError, match=message) as refusal:
        load_or_create_keys(path)
    assert "SECRET" not in str(refusal.value).replace(str(path), "")
    assert path.read_text() == content


def test_a_folder_in_the_files_place(tmp_path):
    with pytest.raises(KeysFileError, match="must be a file"):
        load_or_create_keys(tmp_path)


def test_tabs_pasted_spaces_and_a_comment_in_a_code_page(tmp_path):
    path = tmp_path / "api_tokens.yml"
    path.write_bytes(
        "# clé\n".encode("cp1252") + "api_key:\n\t- a\t# Ann\n\t-\tb\nadmin_key:\xa0c\xa0\n".encode()
    )
    assert read_keys(path) == Keys(("a", "b"), "c")


def test_reading_never_makes_the_file(tmp_path):
    with pytest.raises(KeysFileError, match="No such file"):
        read_keys(tmp_path / "api_tokens.yml")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("mode", "warns"), [(0o600, False), (0o400, False), (0o640, True), (0o604, True)])
def test_a_file_that_others_can_read_gets_a_warning(tmp_path, caplog, mode, warns):
    path = tmp_path / "api_tokens.yml"
    path.write_text("api_key: SECRET\nadmin_key: SECRET2")
    path.chmod(mode)
    read_keys(path)
    assert ("chmod 600" in caplog.text) == warns
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize(("mode", "warns"), [(0o440, False), (0o444, True)])
def test_another_users_file_may_be_shared_through_its_group(tmp_path, caplog, monkeypatch, mode, warns):
    path = tmp_path / "api_tokens.yml"
    path.write_text("api_key: a\nadmin_key: b")
    path.chmod(mode)
    monkeypatch.setattr("os.geteuid", lambda: path.stat().st_uid + 1)
    read_keys(path)
    assert ("chmod 600" in caplog.text) == warns
