"""`gpuloom plan`: show where the config's models would lie, and load nothing."""

import json
import sys
from typing import Annotated

import typer

from daemon.commands.options import ConfigOption
from loaders.errors import GpuloomError

GpusOption = Annotated[
    str | None,
    typer.Option(
        "--gpus",
        metavar="SPEC",
        help="Plan for another machine: GiB per card (24,24,8) or card names (4xA10G, 2x3090,1x4090).",
        show_default=False,
    ),
]


def plan(
    config: ConfigOption = None,
    gpus: GpusOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the drawing.")] = False,
) -> None:
    """Show the models' placement, and exit with 1 if they do not fit. Needs only their config.json."""
    from daemon.config.load import load_config
    from daemon.live.config_outline import outline_config
    from loaders.devices.catalog import describe_machine
    from loaders.devices.inventory import read_inventory
    from loaders.planning.planner import plan_turns
    from loaders.planning.report import draw_turns, turns_json

    loaded = load_config(config)
    for warning in loaded.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    embeddings = loaded.config.embeddings
    if not loaded.config.served_models and not embeddings.embedding_model_name:
        source = f"{loaded.path} names none" if loaded.path else "this folder has no config.yml"
        raise GpuloomError(f"There is no model to plan: {source}. Set model.model_name in a config file.")

    hardware = loaded.config.hardware
    if gpus is not None and hardware.virtual_gpus:
        print("note: --gpus takes the place of hardware.virtual_gpus", file=sys.stderr)
    devices = read_inventory(hardware) if gpus is None else describe_machine(gpus)
    outlines, embedding, warnings = outline_config(loaded)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    plans = plan_turns([outline.to_plan(hardware) for outline in outlines], devices, embedding)
    print(json.dumps(turns_json(plans), indent=2) if as_json else draw_turns(plans))
    if not all(plan.fits for plan in plans):
        raise typer.Exit(1)
