import platform
import subprocess
import sys

import pytest

# Freeing the first block raises glibc's thresholds, so the second comes from the thread's heap and stays there.
REPORT_KEPT_MIB = """
import sys, threading, psutil
from octavo.core import host

def work():
    for _ in range(2):
        b"x" * int(sys.argv[2])

if sys.argv[1] == "small":
    host.keep_heaps_small()
before = psutil.Process().memory_info().rss
(thread := threading.Thread(target=work)).start()
thread.join()
host.trim_heap()
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators keep nothing")
def test_a_threads_heap_keeps_no_large_block():
    def kept_mib(heaps):
        return int(subprocess.check_output([sys.executable, "-c", REPORT_KEPT_MIB, heaps, str(24 << 20)]))

    assert kept_mib("small") < 4 < 20 < kept_mib("usual")


REPORT_LEFT_MIB = """
import asyncio, psutil
from octavo.api.offload import offload
from octavo.server.http.json_reader import parse_json

async def main():
    body = b"[%s]" % b",".join(b'[[],[],[],"%d"]' % number for number in range(300_000))
    before = psutil.Process().memory_info().rss
    await offload(len(body), lambda: len(parse_json(body)))
    await offload(len(body), int)  # It follows the clearing up.
    print((psutil.Process().memory_info().rss - before) >> 20)

asyncio.run(main())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other systems give pages back lazily")
def test_a_large_bodys_objects_leave_no_arenas_behind():
    """They take over 100 MiB."""
    assert int(subprocess.check_output([sys.executable, "-c", REPORT_LEFT_MIB])) < 25
