"""`gpuloom doctor`: check the machine and the config."""

import json
import sys
from typing import Annotated

import typer

from daemon.commands.options import ConfigOption
from loaders.errors import GpuloomError

_MAX_CHECK_TIMEOUT_S = 86_400


def doctor(
    config: ConfigOption = None,
    timeout_s: Annotated[
        float, typer.Option("--timeout", help="Seconds that a check may go without an answer.")
    ] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check the driver, cards, links, port and models, and exit with 1 if the config cannot be served."""
    import msgspec

    from daemon.console.text import show
    from daemon.doctor.examination import run_checks
    from daemon.doctor.findings import format_finding
    from loaders.planning.phrases import counted

    if not 0 < timeout_s <= _MAX_CHECK_TIMEOUT_S:
        raise GpuloomError(
            f"--timeout must be above 0 and at most {_MAX_CHECK_TIMEOUT_S:,} s, not {timeout_s:g}"
        )
    findings = []
    for finding in run_checks(config, timeout_s):
        findings.append(finding)
        if not as_json:
            show(format_finding(finding), sys.stdout)
    failed = [finding.check for finding in findings if finding.level == "error"]
    if as_json:
        print(json.dumps({"ok": not failed, "findings": msgspec.to_builtins(findings)}, indent=2))
    if failed:
        raise GpuloomError(f"the config cannot be served. See: {', '.join(dict.fromkeys(failed))}.")
    if not as_json:
        warnings = sum(finding.level == "warning" for finding in findings)
        print(f"\nNothing found stops the config from being served; {counted(warnings, 'warning')}.")
