"""The options that several subcommands take."""

from pathlib import Path
from typing import Annotated

import typer

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        help="The config file. Default: config.yml in the current folder, if there is one.",
        show_default=False,
    ),
]

UrlOption = Annotated[
    str | None,
    typer.Option(help="The server, such as http://host:5000/v1. Default: the config's daemon."),
]

ApiKeyOption = Annotated[
    str | None,
    typer.Option(envvar="GPULOOM_API_KEY", help="Default, for a server on this machine: the config's key."),
]

QuantizationOption = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="Replaces model.quantization: none, fp8, int8 or int4.")
]
MaxSeqLenOption = Annotated[str | None, typer.Option(metavar="TOKENS", help="Replaces model.max_seq_len.")]
CacheModeOption = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="Replaces model.cache_mode: FP16, FP8, Q8 or Q4.")
]
