"""Settings from environment variables and from flags."""

import re
from collections.abc import Mapping
from pathlib import Path

from daemon.config.key_names import KNOWN_KEYS, KNOWN_SECTIONS, OLD_SPELLINGS, nearest, nearest_key
from daemon.config.layer import Entry, Source
from daemon.config.problems import ConfigError, Origin, Problems
from daemon.config.yaml_tree import parse_tree
from loaders.saved_text import FileText

GPULOOM_PREFIX = "GPULOOM_"
TABBY_PREFIX = "TABBY_"

# Kubernetes and Docker links describe a service NAME in NAME_SERVICE_HOST, NAME_PORT=tcp://... and the like.
_SERVICE_NAME = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_[A-Z]+)?)$")
_SERVICE_VALUE = re.compile(r"(tcp|udp|sctp)://")


def read_environment(environment: Mapping[str, str], prefix: str, problems: Problems) -> Source:
    keys = {prefix + key.upper().replace(".", "_"): key for key in (*KNOWN_KEYS, *OLD_SPELLINGS)}
    source = Source()
    for name, text in sorted(environment.items()):
        if not name.startswith(prefix) or not text.strip():
            continue
        if _SERVICE_NAME.search(name) or (name.endswith("_PORT") and _SERVICE_VALUE.match(text)):
            continue
        if dotted := keys.get(name.upper()):
            section, _, key = dotted.partition(".")
            if entry := _entry(text.strip(), Origin(f"variable {name}", key=dotted), problems):
                source.put(section, key, entry, problems)
        else:
            _report_unknown(name, prefix, keys, problems)
    return source


def read_flags(overrides: Mapping[str, object], problems: Problems) -> Source:
    source = Source()
    for dotted, value in overrides.items():
        section, _, key = dotted.partition(".")
        flag = "--model" if dotted == "model.model_name" else f"--{key.replace('_', '-')}"
        origin = Origin(f"flag {flag}", key=dotted)
        if value == "":
            problems.error(origin, "give the flag a value, or leave it out")
        source.put(section, key, Entry(value, origin, Path.cwd()), problems)
    return source


def _entry(text: str, origin: Origin, problems: Problems) -> Entry | None:
    # An IPv6 address in brackets is not a list.
    if not text.startswith(("[", "{")) or origin.key == "network.host":
        return Entry(text, origin, Path.cwd())
    try:
        node = parse_tree(FileText(text), origin.source, problems)
    except ConfigError as error:
        problems.error(origin, error.problems[0].message)
        return None
    return Entry(node.plain(), origin, Path.cwd(), node)


def _report_unknown(name: str, prefix: str, keys: Mapping[str, str], problems: Problems) -> None:
    origin = Origin(f"variable {name}")
    rest = name.removeprefix(prefix).lower()
    section = next((known for known in KNOWN_SECTIONS if rest.startswith(f"{known}_")), None)
    meant = next((key for key in KNOWN_KEYS if key.partition(".")[2] == rest), None)
    if meant is None and section is not None:
        meant = nearest_key(section, rest.removeprefix(f"{section}_"))
    if meant is None and (variable := nearest(name, keys, cutoff=0.9)):
        meant = keys[variable]
    advice = f"; did you mean {prefix}{meant.upper().replace('.', '_')}?" if meant else ""
    # Other programs use TABBY_ too, and a name with no section may be meant for a wrapper script.
    if section is not None and prefix == GPULOOM_PREFIX:
        problems.error(origin, f"no key has this name{advice or '; docs/configuration.md lists them all'}")
    elif section is not None or meant is not None:
        problems.warn(origin, f"ignored, as no key has this name{advice}")
