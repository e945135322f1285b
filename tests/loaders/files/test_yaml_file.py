"""The YAML reader, as api_tokens.yml and presets use it. tests/daemon/config covers the config's use."""

import pytest

from loaders.files.yaml_file import YamlError, read_yaml, read_yaml_nodes


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "file.yml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    ("content", "value"),
    [
        ("", None),
        ("a: [1e-5, 0x1F, 010, 1:30, 1_000, no, ~, '7']", {"a": [1e-5, 31, 8, 90, 1000, False, None, "7"]}),
        (
            "{7: a, 0x10: b, ~: c, yes: d, e:f: g}",
            {"7": "a", "16": "b", "null": "c", "true": "d", "e:f": "g"},
        ),
        ("a: [!!str 1, !!int '2', ! 3]", {"a": ["1", 2, 3]}),
        ("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}}),
        ("[&a 1, *a, &a 2, *a]", [1, 1, 2, 2]),
        ("[{a: 1, a: 2}]", [{"a": 2}]),
        ("---\n---\na: 1\n---\n", {"a": 1}),
        ("a:\n  b:\n\tc: 1\n", {"a": {"b": {"c": 1}}}),
        ("a:\n  b: 1\n\tc: 2\n", {"a": {"b": 1, "c": 2}}),
        ("'a':\t[1,\t2]\t# note", {"a": [1, 2]}),
        ("a:\xa0b\xa0# note\nc:\n\xa0\xa0-\xa0d\xa0", {"a": "b", "c": ["d"]}),
        ("\ufeffa: 1\r\r\n\ufeffb: 2\rc: 3\x1a", {"a": 1, "b": 2, "c": 3}),
        ('a: ["\\ud83d\\ude00", \ufffd]', {"a": ["\U0001f600", "\ufffd"]}),
        ("a: é".encode("utf-16-be"), {"a": "é"}),
        ("a: b  # é".encode("cp1252"), {"a": "b"}),
        pytest.param(f"[{'1,' * 21_000}]", [1] * 21_000, id="more values than a config may have"),
    ],
)
def test_odd_files_give_the_right_values(save, content, value):
    assert read_yaml(save(content)) == value


def test_nodes_keep_scalars_as_typed_whatever_their_tag(save):
    assert [node.value for node in read_yaml_nodes(save("[0123, 1e5, !x y]")).value] == ["0123", "1e5", "y"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\nb: !SECRET!x y", "line 2: this is not valid YAML"),
        ("a: *SECRET", "line 1: this alias has no anchor"),
        ("a: 'SECRET\nb: 1\n", "line 1: .* close the quote"),
        ("a: !SECRET b", "line 1: this is not valid YAML"),
        ("a: 1\n---\nb: SECRET", "line 3: a second document"),
        ("a: 1\nb: SECRETé".encode("cp1252"), "line 2: .* save the file as UTF-8"),
        ("a: 2024-07-26", "neither text nor a finite number"),
    ],
)
def test_errors_name_the_cause_and_never_quote_the_file(save, content, message):
    with pytest.raises(YamlError, match=message) as refusal:
        read_yaml(save(content))
    assert "SECRET" not in str(refusal.value)
