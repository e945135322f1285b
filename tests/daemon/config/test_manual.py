"""Keeps config.sample.yml and docs/configuration.md in step with the schema."""

import re
from pathlib import Path

import pytest
import yaml

from daemon.config.keys import IGNORED_KEYS, MOVED_KEYS, OLD_SPELLINGS, SHORTHANDS
from daemon.config.schema import SECTIONS, keys_of
from scripts.write_key_tables import with_key_tables

ROOT = Path(__file__).parents[3]
SAMPLE = (ROOT / "config.sample.yml").read_text()
MANUAL = (ROOT / "docs/configuration.md").read_text()
UNSET = (None, (), {}, "")


def _under(heading):
    return MANUAL.split(f"# {heading}\n")[1].split("\n#")[0]


def test_the_sample_loads_as_it_is(load):
    loaded = load(SAMPLE)
    assert (len(loaded.config.served_models), loaded.warnings) == (1, ())


@pytest.mark.parametrize("section", SECTIONS)
def test_the_sample_shows_every_key_with_its_default_and_description(load, section):
    uncommented = re.sub(r"(?m)^  # (?=[a-z0-9_]+: |- \{)", "  ", SAMPLE)
    assert len(load(uncommented).config.served_models) == 2
    shown = yaml.safe_load(uncommented)[section]
    fields = {key: SECTIONS[section].model_fields[key] for key in keys_of(section)}
    assert list(shown) == list(fields)
    settings = SECTIONS[section](**shown)
    comments = SAMPLE.replace("\n  # ", " ")
    for key, field in fields.items():
        assert field.description in comments
        assert field.default in UNSET or getattr(settings, key) == field.default


def test_the_manuals_tables_are_those_of_the_schema():
    emptied = re.sub(r"(?m)^\| `max_seq_len` \| unset .*\n", "", MANUAL)
    assert emptied != MANUAL == with_key_tables(emptied), "run python -m scripts.write_key_tables"


def test_the_manual_lists_the_ignored_keys():
    listed = re.findall(r"`([a-z_]+\.[a-z_]+)`", _under("Ignored keys"))
    assert sorted(listed) == sorted(IGNORED_KEYS)


def test_the_values_that_the_manual_calls_quiet_are(load):
    quiet = re.findall(r"`(\w+)\.(\w+)` \(`(.+?)`\)", _under("Ignored keys"))
    assert len(quiet) == sum(bool(key.honoured) for key in IGNORED_KEYS.values())
    for section, key, value in quiet:
        assert load(f"{section}:\n  {key}: {value}").warnings == ()


def test_the_manual_lists_the_old_spellings():
    assert [
        key for key in (*OLD_SPELLINGS, *MOVED_KEYS, *SHORTHANDS) if key not in _under("TabbyAPI files")
    ] == []


def test_the_manuals_examples_load(load):
    examples = re.findall(r"(?s)```yaml\n(.*?)```", MANUAL)
    assert [len(load(example).config.served_models) for example in examples] == [1, 2, 2]
