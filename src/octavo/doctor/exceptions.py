"""The exceptions in a log, told apart from the wrappers that only say that something else failed."""

import re

from octavo.doctor.paste import Hit, Paste

_WRAPPERS = (
    "Engine core initialization failed",
    "Engine process failed to start",
    "WorkerProc initialization failed",
    "failed to be inspected",
    "Error raised in subprocess",
    "Ninja build failed",
    "EngineDeadError",
    "EngineCore encountered an issue",
    "Could not load any common_ops",
    "returned non-zero exit status",
)


def first_exception(paste: Paste) -> Hit | None:
    """The first that is no wrapper and that the program did not survive."""
    hits = [*paste.find_all(r"Error: \S"), *paste.find_all(r"Exception: \S"), *paste.find_all(r"octavo: error: ")]
    for hit in hits:
        is_exception = hit[0].startswith("octavo") or re.search(r"[A-Za-z]$", hit.before[-1:])
        if is_exception and not hit.is_passing_remark and not any(wrapper in hit.line for wrapper in _WRAPPERS):
            return hit
    return None


def first_wrapper(paste: Paste) -> Hit | None:
    return paste.find(*_WRAPPERS)
