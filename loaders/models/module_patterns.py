"""Matches module names against the lists and patterns in a quantization config, as each quantizer does."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence

Rule = Callable[[Sequence[str]], bool]  # takes all variants of one module's name


def containing(entries: Sequence[str]) -> Rule:
    """AutoAWQ matches any substring. It knows only Mixtral's original names, where `gate` is the router."""

    def rule(names: Sequence[str]) -> bool:
        original = (name for name in names if name.endswith(names[0].removeprefix("model.")))
        return any(entry in name for name in original for entry in entries)

    return rule


def listed(entries: Iterable[str]) -> Rule:
    """Matches a name, a dotted prefix or suffix, or a pattern. `mlp.gate` does not match `mlp.gate_proj`."""
    plain, patterns = set(), []
    for entry in entries:
        if entry.startswith("re:"):
            patterns.append(matching(entry.removeprefix("re:")))
        elif re.fullmatch(r"[\w.]*", entry):
            plain.add(entry.strip("."))
        else:
            patterns.append(matching(rf"(?:{'.' * entry.startswith('*')}{entry})(?:\.|$)"))

    def covers(name: str) -> bool:
        dots = [index for index, character in enumerate(name) if character == "."] if plain else []
        return name in plain or any(name[:dot] in plain or name[dot + 1 :] in plain for dot in dots)

    return lambda names: any(map(covers, names)) or any(rule(names) for rule in patterns)


def wildcards(entries: Sequence[str]) -> Rule:
    """ModelOpt's entries are names or shell patterns. One expression has them all, for speed."""
    plain = listed(entry for entry in entries if re.fullmatch(r"[\w.]*", entry))
    patterns = [fnmatch.translate(entry) for entry in entries if not re.fullmatch(r"[\w.]*", entry)]
    if not patterns:
        return plain
    match = re.compile("|".join(patterns)).match
    return lambda names: plain(names) or any(map(match, names))


def unlisted(entries: Iterable[str]) -> Rule:
    """Each name is tried by itself, so that here a pattern with `gate` also covers Mixtral's w1."""
    rule = listed(entries)
    return lambda names: not any(rule([name]) for name in names)


def matching(pattern: str) -> Rule:
    """Matches a regular expression from the start of the name, as compressed-tensors and GPTQModel do."""
    try:
        match = re.compile(pattern).match
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"the quantization settings have a bad pattern, {pattern!r}: {error}") from None

    def rule(names: Sequence[str]) -> bool:
        # Mixtral's w1 is also spelled gate_proj, but a pattern that needs only `gate` means the router.
        renamed = not names[0].endswith(".gate_proj")
        return any(
            match(name)
            and not (renamed and name.endswith(".gate_proj") and match(name.removesuffix("_proj")))
            for name in names
        )

    return rule
