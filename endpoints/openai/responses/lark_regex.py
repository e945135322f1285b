"""Rewrites a Lark grammar without recursion, such as that of Codex's `apply_patch`, as a regular expression.

A custom tool's text is written inside a call's JSON string, where a `pattern` can apply but a grammar cannot.
"""

import json
import re
from collections import deque

from endpoints.http.errors import quoted

_MAX_DEPTH = 64

_TOKEN = re.compile(
    r"""[ \t\r]+ | (?://|\#)[^\n]*
    | ( "(?:[^"\\\n]|\\.)*"i? | /(?:[^/\\\n]|\\.)+/[ims]* | %?[A-Za-z_][\w.]* | \d+ | -> | \.\. | (?s:.) )""",
    re.VERBOSE,
)
_REPEAT = re.compile(r"~(\d+)(?:\.\.(\d+))?|\{(\d*,?\d*)\}")
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_FLOAT = r"[0-9]+[eE][+-]?[0-9]+|(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "NUMBER": _NUMBER,
    "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


class LarkError(ValueError):
    """The grammar is malformed, or has no regular expression within the limit."""


def lark_to_regex(grammar: str, max_characters: int) -> str:
    """Returns a group that matches what the rule `start` does."""
    if len(grammar) > max_characters:
        raise LarkError(f"it is longer than {max_characters} characters")
    return _Translator(grammar, max_characters).rule("start", 0)


class _Translator:
    def __init__(self, grammar: str, max_characters: int) -> None:
        self._max_characters = max_characters
        self._bodies: dict[str, deque[str]] = {}
        self._regexes: dict[str, str] = {}
        self._open_rules: set[str] = set()
        self._built_characters = 0
        lines: list[list[str]] = [[]]
        for token in filter(None, _TOKEN.findall(grammar)):
            if token == "\n":
                lines += [[]] if lines[-1] else []
                continue
            if token == "|" and not lines[-1] and len(lines) > 1:  # It continues the rule above.
                lines.pop()
            lines[-1].append(token)
        for line in filter(None, lines):
            self._define(line)

    def _define(self, line: list[str]) -> None:
        match line[1:] if line[0] in "?!" else line:
            case ["%import", "common", "(", *names, ")"]:
                for name in names[::2]:
                    self._import(f"common.{name}", name)
            case ["%import", path, "->", name]:
                self._import(path, name)
            case ["%import", path]:
                self._import(path, path.removeprefix("common."))
            case [name, ":", *body] if not name.startswith("%"):
                self._bodies[name.partition(".")[0]] = deque(body)  # What follows a dot is a priority.
            case _:
                raise LarkError(f"{quoted(' '.join(line))} is neither a rule nor an import")

    def _import(self, path: str, name: str) -> None:
        if (regex := _COMMON.get(path.removeprefix("common."))) is None:
            raise LarkError(f"{quoted(path)} cannot be imported")
        self._regexes[name] = f"(?:{regex})"

    def rule(self, name: str, depth: int) -> str:
        if name not in self._regexes:
            if name in self._open_rules:
                raise LarkError(f"the rule {quoted(name)} is recursive, which only repetition can replace")
            if name not in self._bodies:
                raise LarkError(f"{quoted(name)} is not a rule")
            self._open_rules.add(name)
            self._regexes[name] = self._group(self._bodies[name], "", depth)
        return self._regexes[name]

    def _group(self, tokens: deque[str], closing: str, depth: int) -> str:
        if depth > _MAX_DEPTH:
            raise LarkError(f"it is nested more than {_MAX_DEPTH} deep")
        parts: list[str] = []
        characters = 0
        while (token := tokens.popleft() if tokens else "") != closing:
            if token == "->" and tokens:  # An alias only names a node of the parse tree.
                tokens.popleft()
                continue
            parts.append(token if token == "|" else _repeat(self._atom(token, tokens, depth + 1), tokens))
            characters += len(parts[-1])
            self._built_characters += len(parts[-1])
            # Rules that use one another twice over grow exponentially.
            if (
                characters > self._max_characters
                or self._built_characters > _MAX_DEPTH * self._max_characters
            ):
                raise LarkError(f"its rules expand to more than {self._max_characters} characters")
        return f"(?:{''.join(parts)})"

    def _atom(self, token: str, tokens: deque[str], depth: int) -> str:
        if not token:
            raise LarkError("a bracket is not closed")
        if token == "(":
            return self._group(tokens, ")", depth)
        if token == "[":
            return f"(?:{self._group(tokens, ']', depth)}?)"
        if token[0] == "/" and len(token) > 1:
            regex, _, flags = token[1:].rpartition("/")
            return f"(?{flags}:{regex})"
        if token[0] != '"':
            return self.rule(token, depth)
        if len(tokens) > 1 and tokens[0] == "..":
            tokens.popleft()
            ends = (_read_string(token), _read_string(tokens.popleft()))
            if any(len(end) != 1 for end in ends):
                raise LarkError("a range needs one character at each end")
            return "[{}]".format("-".join(rf"\{end}" if end in r"\[]^-&~" else end for end in ends))
        literal = _SPECIAL.sub(r"\\\g<0>", _read_string(token.removesuffix("i")))
        return f"(?{'i' if token.endswith('i') else ''}:{literal})"


def _read_string(token: str) -> str:
    try:
        text = json.loads(token, strict=False)
        return str.encode(text).decode()
    except (ValueError, TypeError):
        raise LarkError(f"{quoted(token)} is not a string") from None


def _repeat(atom: str, tokens: deque[str]) -> str:
    if tokens and tokens[0] in ("?", "*", "+"):
        return atom + tokens.popleft()
    count = ""
    while tokens and (tokens[0].isdecimal() or tokens[0] in ("~", "..", "{", ",", "}")):
        count += tokens.popleft()
    if not count:
        return atom
    if not (bounds := _REPEAT.fullmatch(count)):
        raise LarkError(f"{quoted(count)} is not a number of repetitions")
    written = ",".join(filter(None, bounds.groups()))
    return f"{atom}{{{'0' if written.startswith(',') else ''}{written}}}"
