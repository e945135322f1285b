"""Checks a client's grammar in a child process, before any worker sees it. This module is also that child.

llguidance cannot be interrupted, takes minutes to compile some short grammars, and overflows its stack on a
long chain of rules. Here, that ends only the child.
"""

import contextlib
import functools
import random
import re
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from backends.structured_output.grammars import GrammarError, lark_from_gbnf
from loaders.errors import GpuloomError
from loaders.process.channel import frame, read_messages
from loaders.process.child import parent_connection, start_child

_MAX_GRAMMAR_BYTES = 2**20
_MAX_CPU_S = 2  # CPU time, so that a busy machine refuses no more grammars than an idle one
_TIMEOUT_S = 60
_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**20  # less than a worker's threads have, so a grammar that passes cannot overflow theirs
_WALKED_TOKENS = 32
_MAX_FORCED_BYTES = 2**15  # Forced text is tokenized again for each of its tokens.
_MAX_CAUSE_CHARACTERS = 400
_ALLOWED = re.compile(rb"[^\0]")
# A location in the Lark that we wrap around a pattern or a schema means nothing to the client.
_WRAPPER_LOCATION = re.compile(r"^at 1\(8\): |^at \d+\(\d+\): (?=failed to compile JSON schema)")


class GrammarCheck(msgspec.Struct, frozen=True):
    grammar: str
    is_gbnf: bool = False
    vocab_size: int = 0  # 0 compiles it for no model in particular
    special_tokens: tuple[tuple[int, bytes], ...] = ()  # those that the grammar may name


class _Result(msgspec.Struct, frozen=True):
    lark: str = ""
    problem: str = ""  # in the grammar
    crash: str = ""  # in the checker


class GrammarChecker:
    """Caches its latest results. Threads may share it."""

    def __init__(self) -> None:
        self._run_child = functools.lru_cache(maxsize=64)(_run_child)

    def check(self, check: GrammarCheck) -> str:
        """Returns the grammar in Lark, or raises GrammarError. This blocks unless the result is cached."""
        if (size_bytes := len(check.grammar.encode())) > _MAX_GRAMMAR_BYTES:
            raise GrammarError(f"It has {size_bytes} bytes, and the limit is {_MAX_GRAMMAR_BYTES}.")
        result = self._run_child(check)
        if result.problem:
            raise GrammarError(_summarize(result.problem))
        return result.lark


def _run_child(check: GrammarCheck) -> _Result:
    try:
        with start_child(__name__, quiet=True) as child:
            child.connection.settimeout(_TIMEOUT_S)
            child.connection.sendall(frame(check))
            result: _Result | None = next(read_messages(child.connection, _Result), None)
            exit_code = None if result else child.wait(_TIMEOUT_S)
    except OSError as error:
        raise GpuloomError(f"The process that checks grammars did not run: {error}") from None
    if result and not result.crash:
        return result
    if exit_code == -signal.SIGPROF:
        return _Result(problem=f"It takes more than {_MAX_CPU_S} s to compile. Make it simpler.")
    if exit_code in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return _Result(problem="It is nested too deeply, or needs too much memory. Make it simpler.")
    cause = result.crash if result else f"it ended with status {exit_code}"
    raise GpuloomError(f"The process that checks grammars failed: {cause}")


def _summarize(problem: str) -> str:
    """Drops the lines that quote the grammar, and the list of the byte tokenizer's special tokens."""
    first, *others = problem.strip().split("\n")
    details = [line.removeprefix("error: ") for line in others if line.startswith("error: ")]
    cause = " ".join([first.partition("; following special tokens")[0], *details[:1]])
    cause = _WRAPPER_LOCATION.sub("", cause)
    half = _MAX_CAUSE_CHARACTERS // 2
    return cause if len(cause) <= 2 * half else f"{cause[:half]}...{cause[-half:]}"


class _ByteTokenizer:
    """Has the model's special tokens at their ids, and a token for each byte past the model's ids."""

    bos_token_id = None

    def __init__(self, check: GrammarCheck) -> None:
        self._first_byte_id = check.vocab_size
        self.tokens = [b""] * check.vocab_size + [bytes([byte]) for byte in range(255)] + [b"<|the end|>"]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [self.eos_token_id]
        for token_id, piece in check.special_tokens:
            self.tokens[token_id] = piece
            self.special_token_ids.append(token_id)

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte_id + byte for byte in text]


def _compile(check: GrammarCheck) -> _Result:
    try:
        lark = lark_from_gbnf(check.grammar) if check.is_gbnf else check.grammar
        if lark.lstrip().startswith("{"):  # llguidance would read this as a list of grammars.
            raise GrammarError("It is neither Lark nor GBNF. A JSON Schema goes in json_schema.")
        if not check.vocab_size:
            return _Result(lark, LLMatcher.validate_grammar(lark))
        _walk(lark, _ByteTokenizer(check))
    except GrammarError as error:
        return _Result(problem=str(error))
    except BaseException as error:  # A panic in a Rust extension is not an Exception.
        return _Result(crash=f"{type(error).__name__}: {str(error)[:_MAX_CAUSE_CHARACTERS]}")
    return _Result(lark)


def _walk(lark: str, source: _ByteTokenizer) -> None:
    """Follows a short random path through the grammar, since llguidance does much of its work lazily."""
    tokenizer = LLTokenizer(TokenizerWrapper(source), slices=[])
    matcher = LLMatcher(tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    generator = random.Random(0)
    for step in range(_WALKED_TOKENS):
        if len(matcher.compute_ff_bytes()) > _MAX_FORCED_BYTES:
            raise GrammarError(f"It dictates more than {_MAX_FORCED_BYTES} bytes in a row.")
        allowed = matcher.compute_logit_bias()
        if matcher.is_error():
            if not matcher.get_error().startswith("NoExtension"):
                raise GrammarError(matcher.get_error())
            if step == 0:
                raise GrammarError("No text matches it.")
        choices = [found.start() for found in islice(_ALLOWED.finditer(allowed, 0, source.eos_token_id), 256)]
        if not choices:
            return
        matcher.consume_token(generator.choice(choices))


def main() -> None:
    for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY_BYTES)):
        with contextlib.suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(kind, (limit, limit))
    connection = parent_connection()
    check = next(read_messages(connection, GrammarCheck))
    signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_S)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        connection.sendall(frame(thread.submit(_compile, check).result()))


if __name__ == "__main__":
    main()
