"""Observes the commands, the scripts and the config reader, through their arguments and output alone."""

import io
import json
import os
import re
import runpy
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from unittest.mock import patch

from tests.released.facts import json_fields, read_inputs, read_record
from tests.support.daemon import CHECKOUT, GPULOOM, checkout_environment, clean_environment

_FLAGS_AT_LINE_START = re.compile(r"(?m)^[│* ]{1,6}((?:--[\w-]+[, ]*)+)")


def run_in_process(module, *arguments, folder=CHECKOUT, variables=None):
    """Run `python -m MODULE` and return its output and errors. Hundreds of processes would take minutes."""
    output, errors = io.StringIO(), io.StringIO()
    environment = {**clean_environment(), "COLUMNS": "200", "NO_COLOR": "1", **(variables or {})}
    with (
        chdir(folder),
        patch.dict(os.environ, environment, clear=True),
        patch.object(sys, "argv", [module, *arguments]),
        redirect_stdout(output),
        redirect_stderr(errors),
        suppress(SystemExit),
    ):
        runpy.run_module(module, run_name="__main__")
    return output.getvalue(), errors.getvalue()


def _flags(subject, help_text):
    help_text = re.sub(r"\x1b\[[\d;]*m", "", help_text)
    for flags in _FLAGS_AT_LINE_START.findall(help_text):
        yield from ((subject, "flags", flag) for flag in re.findall(r"--[\w-]+", flags))
    yield from ((subject, "variables", name) for name in re.findall(r"env var: (\w+)", help_text))


def observe_commands(release, folder):
    inputs = read_inputs(release)
    for command in inputs["commands"]:
        yield from _flags(f"gpuloom {command}", run_in_process("daemon", command, "--help")[0])
    for name in inputs["scripts with arguments"]:
        yield from _flags(f"scripts/{name}.py", run_in_process(f"scripts.{name}", "--help")[0])
    for name in inputs["scripts without arguments"]:
        # These start measuring at once, so they are only imported.
        script = CHECKOUT / f"scripts/{name}.py"
        runpy.run_path(script)
        if 'if __name__ == "__main__":' in script.read_text():
            yield "checkout", "scripts", f"scripts/{name}.py"
    for name in ("serve", "test", ".ci/run"):
        if os.access(CHECKOUT / name, os.X_OK):
            yield "checkout", "executables", name
    for path in CHECKOUT.glob("docker-compose*.yml"):
        names = re.findall(r"\$\{(\w+)|(?m:^ +-? ?(HF_TOKEN))", path.read_text())
        yield from ((path.name, "variables", "".join(name)) for name in names)
    for name in inputs["variables"]:
        if name in _serve_with_bad_value(name, folder):
            yield "gpuloom serve", "variables", name


def _serve_with_bad_value(variable, folder):
    """A variable that is read gets a complaint by name. The invalid port ends the command in any case."""
    (folder / "config.yml").write_text("network: {port: invalid}")
    environment = {**checkout_environment(), variable: "invalid"}
    ended = subprocess.run([*GPULOOM, "serve"], cwd=folder, env=environment, capture_output=True, text=True)
    return ended.stdout + ended.stderr


def _flatten(value, path=""):
    if isinstance(value, dict) and (not path or "." not in path or path.endswith(("draft_model", "lora"))):
        return {
            key: leaf
            for name, field in value.items()
            for key, leaf in _flatten(field, f"{path}.{name}".lstrip(".")).items()
        }
    if path == "models":
        entries = {f"models[{index}]": entry for index, entry in enumerate(value)}
        return _flatten(entries)
    return {path: value if isinstance(value, str) else json.dumps(value)}


def _effective_config(folder, content=b"", variables=None):
    """Return what `gpuloom check` makes of a config, by dotted key."""
    (folder / "config.yml").write_bytes(content)
    output, errors = run_in_process("daemon", "check", "--json", folder=folder, variables=variables)
    assert output, f"{content!r} with {variables} is refused: {errors}"
    return _flatten(json.loads(output.replace(str(folder.resolve()), ".")))


def observe_defaults(release, folder):
    for key, value in _effective_config(folder).items():
        section, _, name = key.partition(".")
        yield "defaults", section, f"{name}={value}"


def _released_defaults(release):
    facts = read_record(release / "defaults.yml")
    return {f"{section}.{item.partition('=')[0]}": item.partition("=")[2] for _, section, item in facts}


def _changes(config, defaults):
    """List the released keys that differ from their defaults. Keys that came later are left out."""
    changes = []
    for key, value in config.items():
        inherited = re.sub(r"^models\[\d+\]\.(?=draft_model\.|lora\.)", "", key)
        if defaults.get(re.sub(r"^models\[\d+\]", "model", inherited), value) != value:
            changes.append(f"{key}={value}")
    return changes


def observe_settings(release, folder):
    """Set one key at a time. Its first value is also given through both kinds of environment variable."""
    defaults = _released_defaults(release)
    for section, keys in read_inputs(release)["settings"].items():
        for key, values in keys.items():
            for index, value in enumerate(values):
                config = _effective_config(folder, f"{section}:\n  {key}: {value}\n".encode())
                for prefix in ("GPULOOM", "TABBY") if index == 0 else ():
                    variable = f"{prefix}_{section}_{key}".upper()
                    assert _effective_config(folder, variables={variable: value}) == config, variable
                yield section, f"{key}: {value}", "; ".join(_changes(config, defaults)) or "the defaults"


def observe_configs(release, folder):
    defaults = _released_defaults(release)
    for path in sorted((release / "files/configs").iterdir()):
        changes = _changes(_effective_config(folder, path.read_bytes()), defaults)
        yield from ((path.name, "differs from the defaults in", change) for change in changes)
        yield path.name, "number of differences", str(len(changes))


def observe_plans(release, folder):
    for name, gpus in read_inputs(release)["plans"].items():
        config = (release / "files/configs" / name).read_text()
        (folder / "config.yml").write_text(config)
        variables = {"GPULOOM_MODEL_MODEL_DIR": str(CHECKOUT / "examples/shapes")}
        for spec in gpus:
            output, errors = run_in_process(
                "daemon", "plan", "--json", "--gpus", spec, folder=folder, variables=variables
            )
            assert output, errors
            yield from json_fields("gpuloom plan --json", json.loads(output))
    (folder / "config.yml").write_text(f"model: {{model_name: {CHECKOUT / 'examples/shapes/tiny'}}}")
    for card in read_inputs(release)["cards"]:
        if run_in_process("daemon", "plan", "--json", "--gpus", card, folder=folder)[0]:
            yield "gpuloom plan --gpus", "cards", card


# In the order in which they are recorded: `settings` and `configs` are described relative to `defaults`.
OBSERVERS = {
    "commands": observe_commands,
    "defaults": observe_defaults,
    "settings": observe_settings,
    "configs": observe_configs,
    "plans": observe_plans,
}
