"""Where Octavo keeps what makes a later start quicker."""

import os
from pathlib import Path

VARIABLE = "OCTAVO_PACKED_CACHE"


def cache_root() -> Path | None:
    """None if the cache is turned off."""
    if chosen := os.environ.get(VARIABLE):
        return None if chosen.lower() in ("off", "0") else Path(os.path.expanduser(chosen))  # noqa: PTH111
    # Unlike pathlib's, this expansion does not raise for a user who has no home.
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    return home / "octavo" / "packed" if home.is_absolute() else None
