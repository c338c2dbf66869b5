"""Tries a large grammar in a process of its own, which runs this file.

llguidance follows references by recursion and cannot be interrupted. A long chain of them would overflow the stack and
take the server down, and some shapes would hold a thread for hours.
"""

import resource
import subprocess
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

MAX_CPU_SECONDS = 4
MAX_MEMORY_BYTES = 1 << 30
STACK_BYTES = 4 << 20
"""Half of what a thread has in the server."""
SPECIAL_TOKEN = "<|end|>"
"""The one that stands for all, as the trial has a vocabulary of single bytes."""


def survives_trial(grammar: str) -> bool:
    """Whether compiling ends within the limits. It may still end with an error."""
    child = subprocess.run([sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True)
    if child.returncode > 0:
        raise RuntimeError(f"A grammar's trial could not run: {child.stderr.decode(errors='replace')}")
    return child.returncode == 0


def _compile(grammar: str) -> None:
    LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


def _main() -> None:
    limits = {resource.RLIMIT_CPU: MAX_CPU_SECONDS, resource.RLIMIT_DATA: MAX_MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # A lower limit is in force, or the system has none of this kind.
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_compile, args=(sys.stdin.buffer.read().decode(),)).start()


if __name__ == "__main__":
    _main()
