"""Tries a client's grammar in a process of its own, before any worker sees it.

llguidance cannot be interrupted, takes minutes over some short grammars, and overflows its stack on a long
chain of rules. Here that ends only the trial.
"""

import functools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import msgspec

from backends.guides.grammars import GrammarError
from backends.guides.trial_process import LONGEST_TRIAL_S, Trial, Verdict
from loaders.errors import GpuloomError

_LARGEST_GRAMMAR_BYTES = 2**20
_LONGEST_WAIT_S = 60
_LONGEST_CAUSE_CHARACTERS = 400
# Where a pattern or a schema stands in Lark that the client never saw.
_PLACE_IN_OUR_RULE = re.compile(r"^at 1\(8\): |^at \d+\(\d+\): (?=failed to compile JSON schema)")


def tried_lark(trial: Trial) -> str:
    """The grammar in Lark, or GrammarError. This blocks, unless the same trial was run lately."""
    if (size_bytes := len(trial.grammar.encode())) > _LARGEST_GRAMMAR_BYTES:
        raise GrammarError(f"It has {size_bytes} bytes, and the limit is {_LARGEST_GRAMMAR_BYTES}.")
    verdict = _run(trial)
    if verdict.problem:
        raise GrammarError(_cause(verdict.problem))
    return verdict.lark


def _cause(problem: str) -> str:
    """Without the lines that quote the grammar, or the list of the trial's own special tokens."""
    first, *others = problem.strip().split("\n")
    details = [line.removeprefix("error: ") for line in others if line.startswith("error: ")]
    cause = " ".join([first.partition("; following special tokens")[0], *details[:1]])
    cause = _PLACE_IN_OUR_RULE.sub("", cause)
    half = _LONGEST_CAUSE_CHARACTERS // 2
    return cause if len(cause) <= 2 * half else f"{cause[:half]}...{cause[-half:]}"


@functools.lru_cache(maxsize=64)
def _run(trial: Trial) -> Verdict:
    search_path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    try:
        ended = subprocess.run(
            # -P keeps the working folder off the module path: TabbyAPI's has packages with our names.
            [sys.executable, "-P", "-m", "backends.guides.trial_process"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))},
            input=msgspec.msgpack.encode(trial),
            capture_output=True,
            timeout=_LONGEST_WAIT_S,
            start_new_session=True,  # Ctrl-C is for the daemon, which drains first
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GpuloomError(f"The process that checks grammars did not run: {error}") from None
    match -ended.returncode:
        case 0:
            return msgspec.msgpack.decode(ended.stdout, type=Verdict)
        case signal.SIGPROF:
            return Verdict(problem=f"It takes more than {LONGEST_TRIAL_S} s to compile. Make it simpler.")
        case signal.SIGSEGV | signal.SIGBUS | signal.SIGABRT:
            return Verdict(problem="It is nested too deeply, or needs too much memory. Make it simpler.")
    last_line = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise GpuloomError(f"The process that checks grammars ended with status {ended.returncode}. {last_line}")
