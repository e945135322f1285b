"""Checks a client's grammar in a child process, before any worker sees it. This module is also that child.

llguidance cannot be interrupted, takes minutes to compile some short grammars, and overflows its stack on a
long chain of rules. Here, that ends only the child, and the next check starts another.
"""

import contextlib
import copy
import functools
import random
import re
import resource
import signal
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Self

import msgspec
import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from msgspec.structs import replace

from backends.structured_output.grammars import GrammarError, lark_from_gbnf
from loaders.errors import GpuloomError
from loaders.process.channel import frame, read_messages
from loaders.process.child import Child, parent_connection, start_child

_MAX_GRAMMAR_BYTES = 2**20
_MAX_CPU_S = 2  # CPU time, so that a busy machine refuses no more grammars than an idle one
_TIMEOUT_S = 60
_MEMORY_BYTES = 2**30
_MAX_IDLE_BYTES = 2**28  # An allocator keeps what a large grammar needed, so such a child is replaced.
_STACK_BYTES = 2**20  # less than a worker's threads have, so a grammar that passes cannot overflow theirs
_WALKED_TOKENS = 32
_MAX_FORCED_BYTES = 2**15  # Forced text is tokenized again for each of its tokens.
_MAX_CAUSE_CHARACTERS = 400
_ALLOWED = re.compile(rb"[^\0]")
# A location in the Lark that we wrap around a pattern or a schema means nothing to the client.
_WRAPPER_LOCATION = re.compile(r"^at 1\(8\): |^at \d+\(\d+\): (?=failed to compile JSON schema)")

_SpecialTokens = tuple[tuple[int, bytes], ...]


class GrammarCheck(msgspec.Struct, frozen=True):
    grammar: str
    is_gbnf: bool = False
    vocab_size: int = 0  # 0 compiles it for no model in particular
    special_tokens: _SpecialTokens = ()  # those that the grammar may name


class _Result(msgspec.Struct, frozen=True):
    lark: str = ""
    problem: str = ""  # in the grammar
    crash: str = ""  # in the checker
    is_reusable: bool = False  # whether the child can take another check


class GrammarChecker:
    """Keeps its children warm, and caches its latest results. Threads may share it."""

    def __init__(self) -> None:
        pool = _ChildPool()
        self._run = functools.lru_cache(maxsize=64)(lambda caller, check: pool.run(check))
        self._caller = ""

    def for_caller(self, caller: str) -> Self:
        """Shares the children but no results, whose speed would tell what another caller has sent."""
        checker = copy.copy(self)
        checker._caller = caller
        return checker

    def check(self, check: GrammarCheck) -> str:
        """Returns the grammar in Lark, or raises GrammarError. This blocks unless the result is cached."""
        if (size_bytes := len(check.grammar.encode())) > _MAX_GRAMMAR_BYTES:
            raise GrammarError(f"It has {size_bytes} bytes, and the limit is {_MAX_GRAMMAR_BYTES}.")
        result = self._run(self._caller, check)
        if result.problem:
            raise GrammarError(_summarize(result.problem))
        return result.lark


class _ChildPool:
    """Starts a child only when none is idle, so it never has more than the threads that use it at once."""

    def __init__(self) -> None:
        self._idle: deque[Child] = deque()
        weakref.finalize(self, _close_all, self._idle)

    def run(self, check: GrammarCheck) -> _Result:
        try:
            with contextlib.ExitStack() as unless_kept:
                child = unless_kept.enter_context(self._take())
                result = _exchange(child, check)
                if result.is_reusable:
                    unless_kept.pop_all()
                    self._idle.append(child)
                return result
        except OSError as error:
            raise GpuloomError(f"The process that checks grammars did not run: {error}") from None

    def _take(self) -> Child:
        with contextlib.suppress(IndexError):
            while (child := self._idle.pop()).wait(0) is not None:  # Something killed it while it was idle.
                child.connection.close()
            return child
        return start_child(__name__, quiet=True)


def _close_all(children: Iterable[Child]) -> None:
    for child in children:
        child.connection.close()


def _exchange(child: Child, check: GrammarCheck) -> _Result:
    child.connection.settimeout(_TIMEOUT_S)
    child.connection.sendall(frame(check))
    result: _Result | None = next(read_messages(child.connection, _Result), None)
    if result and not result.crash:
        return result
    exit_code = None if result else child.wait(_TIMEOUT_S)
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

    def __init__(self, vocab_size: int, special_tokens: _SpecialTokens) -> None:
        self._first_byte_id = vocab_size
        self.tokens = [b""] * vocab_size + [bytes([byte]) for byte in range(255)] + [b"<|the end|>"]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = [self.eos_token_id]
        for token_id, piece in special_tokens:
            self.tokens[token_id] = piece
            self.special_token_ids.append(token_id)

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte_id + byte for byte in text]


@functools.lru_cache(maxsize=4)
def _byte_tokenizer(vocab_size: int, special_tokens: _SpecialTokens) -> LLTokenizer:
    """Building it takes ten times as long as checking a small grammar."""
    return LLTokenizer(TokenizerWrapper(_ByteTokenizer(vocab_size, special_tokens)), slices=[])


def _compile(check: GrammarCheck) -> _Result:
    try:
        lark = lark_from_gbnf(check.grammar) if check.is_gbnf else check.grammar
        if lark.lstrip().startswith("{"):  # llguidance would read this as a list of grammars.
            raise GrammarError("It is neither Lark nor GBNF. A JSON Schema goes in json_schema.")
        if not check.vocab_size:
            return _Result(lark, LLMatcher.validate_grammar(lark))
        _walk(lark, _byte_tokenizer(check.vocab_size, check.special_tokens))
    except GrammarError as error:
        return _Result(problem=str(error))
    except BaseException as error:  # A panic in a Rust extension is not an Exception.
        return _Result(crash=f"{type(error).__name__}: {str(error)[:_MAX_CAUSE_CHARACTERS]}")
    return _Result(lark)


def _walk(lark: str, tokenizer: LLTokenizer) -> None:
    """Follows a short random path through the grammar, since llguidance does much of its work lazily."""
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
        choices = [found.start() for found in islice(_ALLOWED.finditer(allowed, 0, tokenizer.eos_token), 256)]
        if not choices:
            return
        matcher.consume_token(generator.choice(choices))


def main() -> None:
    for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY_BYTES)):
        with contextlib.suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(kind, (limit, limit))
    connection, process = parent_connection(), psutil.Process()
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        for check in read_messages(connection, GrammarCheck):  # This ends with the parent.
            signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_S)
            result = thread.submit(_compile, check).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            is_reusable = process.memory_info().rss <= _MAX_IDLE_BYTES
            connection.sendall(frame(replace(result, is_reusable=is_reusable)))


if __name__ == "__main__":
    main()
