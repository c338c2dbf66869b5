"""Measures how light a server is, on Linux: launch to first token, resident memory, and CPU time while idle.

python footprint.py 'octavo serve MODEL --port {port}'
"""

import json
import sys
import time
import urllib.request
from pathlib import Path

import psutil
from servers import running

LAUNCHES = 5
SETTLING_S, IDLE_S = 4, 5


def first_token(port: int) -> None:
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode(), headers)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()


def peak_resident_mb(pid: int) -> int:
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return round(int(fields["VmHWM"].split()[0]) * 1024 / 1e6)


def cpu_ms(pid: int) -> float:
    """In steps of 10 ms. It includes threads that have ended."""
    times = psutil.Process(pid).cpu_times()
    return float(times.user + times.system) * 1e3


def main(command: str) -> None:
    seconds = []
    for launch in range(LAUNCHES):
        start = time.perf_counter()
        with running(command) as (port, pid):
            first_token(port)
            seconds.append(round(time.perf_counter() - start, 2))
            if launch == LAUNCHES - 1:
                time.sleep(SETTLING_S)
                before = cpu_ms(pid)
                time.sleep(IDLE_S)
                figures = {"peak_resident_mb": peak_resident_mb(pid), "idle_cpu_ms": round(cpu_ms(pid) - before, 2)}
    print(json.dumps({"first_token_s": seconds, **figures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
