"""A config with an error still gives an address or a folder, unless the error may be in those keys."""

import re
from pathlib import Path

import pytest

from daemon.config.partial import load_partial_config
from daemon.config.problems import ConfigError

NEEDED = ["network.host", "network.port", "network.api_tokens_file", "model.model_dir", "lora.lora_dir"]
GOOD = """\
network:
  port: 6001  # for the team
  disable_auth: false
model:
  model_dir: big
  model_name: tiny
  max_seq_len: 4096
models:
  - model_name: other
    model_dir: elsewhere
logging:
  log_prompt: false
"""


def read(folder, text, needed=NEEDED):
    (folder / "config.yml").write_text(text)
    return load_partial_config(folder / "config.yml", needed)


def test_a_valid_config_has_no_error(tmp_path):
    loaded, error = read(tmp_path, GOOD)
    assert (loaded.config.network.port, error) == (6001, None)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("max_seq_len", "max_seq_length"),
        ("4096", "many"),
        ("disable_auth", "disable_oauth"),
        ("logging", "loging"),
        ("model_name: tiny", "model_nme: tiny"),
        ("model_dir: elsewhere", "model_dri: elsewhere"),
        ("  max_seq_len", "max_seq_len"),
        ("log_prompt: false", "log_prompt: false\n  log_prompt: true"),
        # The rest are not YAML.
        ("  max_seq_len", "   max_seq_len"),
        ("  max_seq_len", " max_seq_len"),
        ("model_name: tiny", 'model_name: "tiny'),
        ("model_name: tiny", "model_name tiny"),
        ("disable_auth: false", "disable_auth: [false"),
        ("logging:", "logging"),
        ("network:", "```yaml\nnetwork:"),
    ],
)
def test_a_typo_elsewhere_leaves_the_needed_keys(tmp_path, right, wrong):
    loaded, error = read(tmp_path, GOOD.replace(right, wrong))
    assert (loaded.config.network.port, loaded.config.model.model_dir) == (6001, tmp_path / "big")
    assert "config.yml, line " in str(error)


@pytest.mark.parametrize("also_not_yaml", ["", "limits: [\n"])
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("6001", "many"),
        ("port:", "prot:"),
        ("port: 6001", "port 6001"),
        ("port: 6001", "port:6001"),
        ("  port", "port"),
        ("network:", "netwrk:"),
        ("network:", "server:"),
        ("network:", "network"),
        ("model_dir: big", "model_dri: big"),
        ("model_dir: big", "model-dir: big"),
        ("model:", "modle:"),
        ("logging:", "network:\n  port: 6002\nlogging:"),
        ("  log_prompt: false", "  host: 0.0.0.0"),
        ("  model_name: tiny", "  lora: {lora_dri: mine}"),
    ],
)
def test_a_typo_in_a_needed_key_is_not_replaced_by_the_default(tmp_path, right, wrong, also_not_yaml):
    with pytest.raises(ConfigError, match=r"config\.yml, line "):
        read(tmp_path, GOOD.replace(right, wrong) + also_not_yaml)


def test_a_misspelt_section_counts_only_if_it_may_hold_a_needed_key(tmp_path):
    loaded, error = read(tmp_path, "modle:\n  model_name: tiny\n  # model_dir: models\n")
    assert loaded.config.model.model_dir == tmp_path / "models"
    assert "did you mean model?" in str(error)


def test_every_broken_line_of_the_sample_leaves_the_address(tmp_path):
    lines = (Path(__file__).parents[3] / "config.sample.yml").read_text().split("\n")
    lines[lines.index("network:")] += "\n  port: 6001"
    lines = [line for line in lines if not line.startswith("  port:")]
    settings = [index for index, line in enumerate(lines) if re.match(r" *(?!network|host)\w+:", line)]
    assert len(settings) > 8
    for index in settings:
        broken = [*lines[:index], f'{lines[index]} "[: x: y', *lines[index + 1 :]]
        loaded, error = read(tmp_path, "\n".join(broken), NEEDED[:3])
        assert loaded.config.network.port == 6001 and error


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="no such file"):
        load_partial_config(tmp_path / "config.yml", NEEDED)
