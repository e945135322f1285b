import textwrap

import pytest

from daemon.config.load import load_config
from daemon.config.problems import ConfigError


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Saves text or bytes as ./config.yml and loads it, with none of this process's variables."""
    monkeypatch.chdir(tmp_path)

    def load(content, flags=None, **environment):
        saved = content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode()
        (tmp_path / "config.yml").write_bytes(saved)
        return load_config(None, flags or {}, environment)

    return load


@pytest.fixture
def errors(load):
    """Like `load`, for a config that must be refused. Returns one line for each problem."""

    def errors(content, flags=None, **environment):
        with pytest.raises(ConfigError) as refusal:
            load(content, flags, **environment)
        return [str(problem) for problem in refusal.value.problems]

    return errors
