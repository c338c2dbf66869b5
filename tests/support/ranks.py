"""Looking at, and after, the processes of a server's ranks."""

import ipaddress
import re
from contextlib import suppress

import psutil

from tests.support.server_process import eventually

ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 4000, "ignore_eos": True}
SLOW_STEPS = """
import time
from octavo.engine.engine import Engine
step = Engine.step
Engine.step = lambda self: time.sleep(0.05) or step(self)
"""


def ranks_of(server, count):
    """As the log names them, replica by replica."""
    server.wait_for_log(rf"(?s)(Started rank .*?){{{count}}}\n")
    return [psutil.Process(int(pid)) for pid in re.findall(r"Started rank .*\(pid (\d+)", server.log)]


def wait_until_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(lambda: all(map(is_gone, processes)))


def addresses_in_use(processes):
    """Both ends of every internet socket, listening ones included."""
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                for address in (ipaddress.ip_address(end.ip) for end in (connection.laddr, connection.raddr) if end):
                    found.add(str(getattr(address, "ipv4_mapped", None) or address))
    return found
