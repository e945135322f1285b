"""Loads the config. In rising precedence: defaults, the file, TABBY_ variables, GPULOOM_ variables, flags."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import MappingProxyType

from daemon.config.models import overlay, resolve_models
from daemon.config.problems import Origin, Problems
from daemon.config.schema import Config, DeveloperSettings, LoggingSettings, NetworkSettings, SamplingSettings
from daemon.config.sources import (
    GPULOOM_PREFIX,
    TABBY_PREFIX,
    FileReader,
    ListedModel,
    Source,
    read_environment,
    read_flags,
    report_ignored_keys,
)
from daemon.config.tree import parse_tree, read_config_text
from daemon.config.validation import validate
from loaders.files.text import FileText
from loaders.settings.hardware import HardwareSettings
from loaders.settings.limits import LimitSettings
from loaders.settings.model import EmbeddingSettings

DEFAULT_FILE = Path("config.yml")


@dataclass(frozen=True)
class LoadedConfig:
    """A validated config and where it came from. All of its paths are absolute."""

    config: Config
    path: Path | None  # None if there is no config file.
    folder: Path
    warnings: tuple[str, ...]
    # The file sets these keys, but `config` omits them because what they name could not be loaded.
    skipped_keys: frozenset[str] = frozenset()

    @property
    def keys_file(self) -> Path:
        return self.config.network.api_tokens_file


def load_config(
    path: Path | None,
    overrides: Mapping[str, object] = MappingProxyType({}),
    environment: Mapping[str, str] = os.environ,
) -> LoadedConfig:
    """Raises ConfigError with every problem found.

    If `path` is None, ./config.yml is read if it exists. `overrides` maps dotted keys to the values of flags,
    with None for a flag that was not given.
    """
    problems = Problems()
    path = path or default_file(problems)
    text = read_config_text(path) if path else FileText("")
    loaded = merge_sources(path, text, overrides, environment, problems)
    problems.raise_errors()
    return loaded


def merge_sources(
    path: Path | None,
    text: FileText,
    overrides: Mapping[str, object],
    environment: Mapping[str, str],
    problems: Problems,
) -> LoadedConfig:
    """Raises ConfigError if `text` is not YAML. A bad key or value is recorded in `problems` and left out."""
    # Symlinks are not resolved: a mounted config often links into a folder that each edit replaces.
    folder = path.absolute().parent if path else Path.cwd()
    from_file = Source()
    listed: list[ListedModel] = []
    if path:
        root = parse_tree(text, str(path), problems)
        from_file, listed = FileReader(str(path), folder, problems).read(root)
    sources = [
        from_file,
        read_environment(environment, TABBY_PREFIX, problems),
        read_environment(environment, GPULOOM_PREFIX, problems),
        read_flags(overrides, problems),
    ]

    for source in sources:
        source.fold_moved_keys(problems)
    chosen = None
    for source in sources[1:]:
        chosen = source.entries.pop("model.model_name", chosen)
    for entry in listed:  # A flag also replaces what an entry of `models:` sets for itself.
        entry.source.entries.update(sources[-1].entries)
    merged = Source({key: entry for source in sources for key, entry in source.entries.items()})
    report_ignored_keys(merged, [model.source for model in listed], problems)
    shared = reduce(overlay, (source.model_keys() for source in sources))
    model, models = resolve_models(shared, listed, chosen, folder, problems)
    config = Config(
        network=validate(NetworkSettings, merged.section("network"), folder, problems),
        logging=validate(LoggingSettings, merged.section("logging"), folder, problems),
        hardware=validate(HardwareSettings, merged.section("hardware"), folder, problems),
        sampling=validate(SamplingSettings, merged.section("sampling"), folder, problems),
        limits=validate(LimitSettings, merged.section("limits"), folder, problems),
        developer=validate(DeveloperSettings, merged.section("developer"), folder, problems),
        embeddings=validate(EmbeddingSettings, merged.section("embeddings"), folder, problems),
        model=model,
        models=models,
    )
    if config.network.allowed_image_networks and not config.network.fetch_image_urls:
        origin = merged.entries["network.allowed_image_networks"].origin
        problems.warn(origin, "ignored, as fetch_image_urls is off")
    return LoadedConfig(config, path.absolute() if path else None, folder, problems.warnings)


def default_file(problems: Problems) -> Path | None:
    # A dangling symlink counts, so that a config that went missing is an error instead of the defaults.
    if os.path.lexists(DEFAULT_FILE):
        return DEFAULT_FILE
    for lookalike in ("config.yaml", "config.yml.txt"):
        if os.path.lexists(lookalike):
            problems.warn(
                Origin(lookalike), f"not read; rename it to {DEFAULT_FILE}, or name it with --config"
            )
    return None
