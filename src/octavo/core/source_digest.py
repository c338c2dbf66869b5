"""Names the code that made a file. The version would not do, as a checkout changes many times under one."""

import os
from functools import cache
from hashlib import sha256
from pathlib import Path

from octavo.core.version import __version__

_PACKAGE = Path(__file__).parent.parent


@cache
def digest_source(*folders: str) -> bytes:
    """Of the Python and C under these folders of the package, or with none given under all of it."""
    digest = sha256(__version__.encode())
    for top in folders or ("",):
        for folder, children, names in os.walk(_PACKAGE / top):
            children[:] = sorted(set(children) - {"__pycache__"})
            for name in sorted(names):
                if name.endswith((".py", ".c", ".h")):
                    digest.update(Path(folder, name).read_bytes())
    return digest.digest()
