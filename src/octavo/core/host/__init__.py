"""The machine, and all that Python code asks of the operating system beyond POSIX.

`linux.py` and `macos.py` have the same names, and the first documents them. The kernels' counterpart is `system.h`.
"""

import sys

if sys.platform == "darwin":
    from octavo.core.host.macos import *  # noqa: F403
else:
    from octavo.core.host.linux import *  # noqa: F403
