"""Loads the config. Weakest first: defaults, the file, TABBY_ variables, GPULOOM_ variables, flags."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import MappingProxyType

from daemon.config.file_text import read_text
from daemon.config.layer import Layer, report_inactive_keys
from daemon.config.layouts import LayoutReader, ListedModel
from daemon.config.models import overlay, resolve_models
from daemon.config.overrides import OUR_PREFIX, TABBY_PREFIX, read_environment, read_flags
from daemon.config.problems import Findings, Origin
from daemon.config.schema import Config, DeveloperSettings, LoggingSettings, NetworkSettings, SamplingSettings
from daemon.config.validation import validate
from daemon.config.yaml_tree import parse_tree
from loaders.limits import LimitSettings
from loaders.settings import EmbeddingSettings, HardwareSettings

DEFAULT_FILE = Path("config.yml")


@dataclass(frozen=True)
class LoadedConfig:
    """Every path in it is absolute."""

    config: Config
    # None when there is no file.
    path: Path | None
    folder: Path
    warnings: tuple[str, ...]
    # Keys of the file that `config` goes without, as they could not be honoured.
    left_out: frozenset[str] = frozenset()

    @property
    def keys_file(self) -> Path:
        return self.config.network.api_tokens_file


def load_config(
    path: Path | None,
    overrides: Mapping[str, object] = MappingProxyType({}),
    environment: Mapping[str, str] = os.environ,
) -> LoadedConfig:
    """Raises ConfigError with every problem found.

    `path` None means ./config.yml if it exists. `overrides` maps dotted keys to the values of flags, and None
    stands for a flag that was not given.
    """
    findings = Findings()
    path = path or _default_file(findings)
    # Links are not followed: a mounted config is often a link into a folder that is replaced at each edit.
    folder = path.absolute().parent if path else Path.cwd()
    from_file = Layer()
    listed: list[ListedModel] = []
    if path:
        root = parse_tree(read_text(path), str(path), findings)
        from_file, listed = LayoutReader(str(path), folder, findings).read(root)
    layers = [
        from_file,
        read_environment(environment, TABBY_PREFIX, findings),
        read_environment(environment, OUR_PREFIX, findings),
        read_flags(overrides, findings),
    ]

    for layer in layers:
        layer.fold_moved_keys(findings)
    chosen = None
    for layer in layers[1:]:
        chosen = layer.entries.pop("model.model_name", chosen)
    merged = Layer({key: entry for layer in layers for key, entry in layer.entries.items()})
    report_inactive_keys(merged, [model.layer for model in listed], findings)
    shared = reduce(overlay, (layer.model_keys() for layer in layers))
    model, models = resolve_models(shared, listed, chosen, folder, findings)
    config = Config(
        network=validate(NetworkSettings, merged.section("network"), folder, findings),
        logging=validate(LoggingSettings, merged.section("logging"), folder, findings),
        hardware=validate(HardwareSettings, merged.section("hardware"), folder, findings),
        sampling=validate(SamplingSettings, merged.section("sampling"), folder, findings),
        limits=validate(LimitSettings, merged.section("limits"), folder, findings),
        developer=validate(DeveloperSettings, merged.section("developer"), folder, findings),
        embeddings=validate(EmbeddingSettings, merged.section("embeddings"), folder, findings),
        model=model,
        models=models,
    )
    findings.raise_errors()
    return LoadedConfig(config, path.absolute() if path else None, folder, findings.warnings)


def _default_file(findings: Findings) -> Path | None:
    # A link that leads nowhere is a config that went missing, not a wish for the defaults.
    if os.path.lexists(DEFAULT_FILE):
        return DEFAULT_FILE
    for lookalike in ("config.yaml", "config.yml.txt"):
        if os.path.lexists(lookalike):
            findings.warn(
                Origin(lookalike), f"not read; rename it to {DEFAULT_FILE}, or name it with --config"
            )
    return None
