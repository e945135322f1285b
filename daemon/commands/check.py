"""`gpuloom check`: validate the config and print what it comes to."""

import json
import sys
from typing import Annotated

import typer

from daemon.commands.options import ConfigOption


def check(
    config: ConfigOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of YAML.")] = False,
) -> None:
    """Validate the config and print it in full, under the current key names. Needs no model files."""
    from daemon.config.effective import effective_config, effective_yaml
    from daemon.config.load import load_config

    loaded = load_config(config)
    for warning in loaded.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if loaded.path is None:
        print("note: there is no config.yml in this folder, so no file was read", file=sys.stderr)
    elif not loaded.config.served_models:
        print("note: the config names no model; set model.model_name", file=sys.stderr)
    if as_json:
        print(json.dumps(effective_config(loaded.config), indent=2))
    else:
        # The output is a config file, so it is UTF-8 whatever the locale.
        sys.stdout.buffer.write(effective_yaml(loaded.config).encode())
