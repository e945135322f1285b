import re
import resource
import stat

import pytest

from endpoints.http.context import HttpContext, HttpOptions
from endpoints.http.keys import KeyLimits, Keys, KeysFileError, load_or_create_keys, read_keys, reread_keys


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


def keys_of(tmp_path, text, **options):
    (path := tmp_path / "api_tokens.yml").write_text(text, **options)
    return read_keys(path)


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("api_key: a\nadmin_key: z\n", {"a": "key-1"}),
        ("admin_key: z\napi_key:\n- a\n- 'b #'\n", {"a": "key-1", "b #": "key-2"}),
        ("api_key: []\nadmin_key: z\n", {}),
        ("api_key: [a, b, a]\nadmin_key: z\n", {"a": "key-1", "b": "key-2"}),
        ("api_key: z\nadmin_key: z\n", {}),
        ("api_key: [&same z, a]\nadmin_key: *same\n", {"a": "key-1"}),
        ('{"api_key": ["ann: a", "null"], "admin_key": "z"}', {"ann: a": "key-1", "null": "key-2"}),
        ("---\napi_key: |\n  clé\nadmin_key: >\n  z\n...\n", {"clé": "key-1"}),
        ("api_key:\n  ann:a\nadmin_key: !!str z\n", {"ann:a": "key-1"}),
        ("api_key: [models, admin, 0x1F, true]\nadmin_key: z\n", {"models": "key-1", "true": "key-4"}),
    ],
)
def test_every_shape_of_the_first_release_opens_unchanged(tmp_path, content, names):
    callers = HttpContext(HttpOptions(), keys_of(tmp_path, content)).callers
    for key, name in names.items():
        caller = callers.find(key.encode())
        assert (caller.name, caller.limits, caller.is_admin) == (name, KeyLimits(), False)
    assert callers.find(b"z").is_admin and callers.find(b"") is None
    assert (tmp_path / "api_tokens.yml").read_text() == content


NAMED = """\
api_key:
  ann: 0123  # Ann
  bo@example.com:
    key: [old, new]
    models: [a, 1.5]
    max_concurrent_requests: 4
  Zoë Ng: {key: z, models: a}
  007: q
admin_key: owner
"""


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (NAMED, {}),
        (NAMED, {"encoding": "utf-16", "newline": "\r\n"}),
        (NAMED.replace("  ", "\t"), {"encoding": "utf-8-sig"}),
        (NAMED.replace("  ", "\xa0\xa0"), {}),
        (re.sub(r"(?m)^  (\S)", r"- \1", NAMED), {}),
    ],
)
def test_named_keys_and_their_limits(tmp_path, text, options):
    names = {"0123": "ann", "old": "bo@example.com", "new": "bo@example.com", "z": "Zoë Ng", "q": "007"}
    limits = {"bo@example.com": KeyLimits(("a", "1.5"), 4), "Zoë Ng": KeyLimits(("a",))}
    limits |= dict.fromkeys(("ann", "007"), KeyLimits())
    assert keys_of(tmp_path, text, **options) == Keys(tuple(names), "owner", names, limits)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("ann: SECRET\n  bo: SECRET", "line 4: this key is also on line 3"),
        ("ann: SECRET\n  ann: SECRET2", "line 4: this name is also on line 3"),
        ("ann: SECRET0", "line 1: admin_key is also the named key of line 3"),
        ("ann: SECRET\n  models: [a]", "line 4: this is a setting, where a name belongs"),
        ("- name: ann\n    key: SECRET", "line 3: this is a setting"),
        ("Admin: SECRET", "line 3: this name belongs to admin_key"),
        ("{ann:SECRET}", "line 3: a name cannot hold a colon"),
        (f"SECRET{'0f' * 16}: ann", "line 3: this name looks like a key"),
        ("ann: SECRET\n  SECRET: bo", "line 4: this name is also a key"),
        ('"SECRET\\n2": a', "line 3: a name must be at most 64 printable"),
        (f"{'SECRET' * 11}: a", "line 3: a name must be at most 64 printable"),
        ("[SECRET]: a", "line 3: a name must be a string"),
        ("ann: ''", "line 3: a key must be a string"),
        ("ann:\n    key: a\n    SECRET: b", "line 5: only key, models and max_concurrent_requests belong"),
        ("ann: {key: SECRET, models: [[a]]}", "line 3: a model's name must be a string"),
        *(
            (f"ann: {{key: a, max_concurrent_requests: {count}}}", "line 3: .* a whole number above 0")
            for count in ("0", "-1", "2.5", "SECRET", "[1]", "")
        ),
    ],
)
def test_a_bad_entry_is_refused_by_its_line_and_never_quoted(tmp_path, entries, message):
    with pytest.raises(KeysFileError, match=message) as refusal:
        keys_of(tmp_path, f"admin_key: SECRET0\napi_key:\n  {entries}\n")
    assert "SECRET" not in str(refusal.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    "commented",
    [
        "# api_key: a",
        "api_key: # a",
        "api_key:\n  # - a",
        "api_key:\n  - # a",
        "api_key:\n  # ann: a",
        "api_key:\n  ann: # a",
        "api_key:\n  ann:\n    # key: a\n    models: [m]",
    ],
)
def test_commenting_out_the_last_key_revokes_it(tmp_path, caplog, commented):
    (path := tmp_path / "api_tokens.yml").write_text(f"{commented}\nadmin_key: z\n")
    keys, error = reread_keys(path, Keys(("a",), "z"))
    assert (keys.api_keys, keys.admin_key, error) == ((), "z", None)
    assert "only the admin key works" in caplog.text


@pytest.mark.parametrize(
    ("value", "warns"),
    [("ann:SECRET", True), ("SECRET, b", True), ("\n  SECRET\n  b", True), ("'a: b'", False)],
)
def test_what_looks_like_a_name_or_a_list_but_is_one_key_gets_a_warning(tmp_path, caplog, value, warns):
    assert len(keys_of(tmp_path, f"api_key: {value}\nadmin_key: z").api_keys) == 1
    assert ("read as one key" in caplog.text) == warns and "SECRET" not in "".join(caplog.messages).replace(
        str(tmp_path), ""
    )


def test_commenting_out_the_last_model_allows_none(tmp_path):
    keys = keys_of(tmp_path, "api_key:\n  ann:\n    key: a\n    models:\n      # - m\nadmin_key: z\n")
    assert keys.limits["ann"].models == ()


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("api_key: [k-ann, k-bo, k-new\nadmin_key: z", ("k-ann", "k-bo")),
        ("api_key:\n  ann: k-ann\n  # bo: k-bo\n cy k-new\nadmin_key: y", ("k-ann",)),
        ("api_keys: [k-ann-2, k-bo]  # k-ann\nadmin_key: z", ("k-bo",)),
        ("# api_key: [k-ann, k-bo]\n# admin_key: z", ()),
        ("", ("k-ann", "k-bo")),
        (None, ("k-ann", "k-bo")),
    ],
)
def test_a_broken_file_grants_nothing_and_still_revokes(tmp_path, text, kept):
    path, limits = tmp_path / "api_tokens.yml", {"ann": KeyLimits(("m",))}
    if text is not None:
        path.write_text(text)
    keys, error = reread_keys(path, Keys(("k-ann", "k-bo"), "z", {"k-ann": "ann"}, limits))
    assert keys == Keys(kept, "z", {"k-ann": "ann"}, limits)
    assert str(path) in error and ("revoked" in error) == (len(kept) < 2)


def test_an_unnamed_key_keeps_its_number_when_the_list_changes():
    context = HttpContext(HttpOptions(), Keys(("a", "b"), "z"))
    identity = context.callers.find(b"b").identity
    context.keys = Keys(("c", "b", "d"), "z", {"d": "key-3"}, {"key-3": KeyLimits()})
    assert [context.callers.find(key).name for key in (b"b", b"c", b"d")] == ["key-2", "key-4", "key-3"]
    assert context.callers.find(b"a") is None and context.callers.find(b"b").identity == identity


@pytest.mark.parametrize("room_bytes", [0, 50])
def test_a_full_disk_leaves_no_file_to_block_the_next_start(tmp_path, room_bytes):
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, limit[1]))
    try:
        with pytest.raises(KeysFileError, match=r"Cannot create .*: File too large"):
            load_or_create_keys(tmp_path / "api_tokens.yml")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert not any(tmp_path.iterdir())
    assert load_or_create_keys(tmp_path / "api_tokens.yml")[1]
    assert [file.name for file in tmp_path.iterdir()] == ["api_tokens.yml"]
